# Exported from notebooks/operators/04_pointers.md; last synced as 313be1c6043e.
"""The `host` device: torch_npu's operators and graphs, computed by kernels tuned for a CPU."""
