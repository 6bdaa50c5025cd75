# Exported from notebooks/features/07_quantization.md; last synced as 7e9a2aef4597.
"""Integer weights. A format reads a `Weight`; a scheme multiplies by it."""
