# Exported from notebooks/scaling/06_sleep.md; last synced as 2fe9d5b58b34.
"""Controls over a running engine: sleep, weight updates, scheduling policies and profiles."""
