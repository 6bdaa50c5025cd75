# Exported from notebooks/engine/06_batches.md; last synced as f061433571e2.
"""From the scheduler's decision to sampled tokens."""
