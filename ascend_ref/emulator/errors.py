# Exported from notebooks/devices/03_placeholder_cann.md; last synced as c71684121c97.
"""The emulator's one exception."""


class EmulatorError(RuntimeError):
    """The emulator cannot start, or the program did something that a card would not do."""
