# Exported from notebooks/features/02_lora.md; last synced as b295c8baa05a.
"""LoRA adapters: any mixture of them in one batch, inside the graph."""
