# Exported from notebooks/devices/01_devices.md; last synced as 7af00fda9174.
"""The only code, with the operators, that knows which device it is on."""
