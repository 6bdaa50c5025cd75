# Exported from notebooks/scaling/06_sleep.md; last synced as 5ecab2901791.
"""Controls over a running engine: sleep, weight updates, scheduling policies and profiles."""

from typing import NoReturn


def refuse(what: str, reason: str) -> NoReturn:
    raise ValueError(f"{what} is refused: {reason}")
