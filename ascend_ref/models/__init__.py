# Exported from notebooks/models/01_windows.md; last synced as 5fbc7794de0e.
"""What kinds of model need beyond a dense decoder of text."""
