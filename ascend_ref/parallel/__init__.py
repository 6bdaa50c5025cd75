# Exported from notebooks/scaling/01_tensor_parallelism.md; last synced as e17679dd0eaf.
"""One engine on several devices: HCCL between cards, and gloo between processes on the host."""
