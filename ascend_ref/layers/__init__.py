# Exported from notebooks/engine/04_layers.md; last synced as e38033aa7aef.
"""The layers that we put under vLLM's model code. Each is a few operator calls."""
