# Exported from notebooks/features/04_speculation.md; last synced as 2f68565770b6.
"""Speculative decoding: guess the next tokens cheaply, and let the model check them in one step."""
