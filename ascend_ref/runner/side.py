# Exported from notebooks/engine/07_runner.md; last synced as 79d2c5cd36a2.
"""An input that a model takes beside its tokens and positions."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput

from ascend_ref.device.transfer import Transfer
from ascend_ref.requests import Share


class Side:
    """The first four methods are called in this order in every step."""

    def follow(self, schedule: SchedulerOutput) -> None:
        """Apply the scheduler's changes."""

    def stage(self, shares: list[Share], transfer: Transfer) -> bool:
        """Add to the upload. False says that no graph can run this step."""
        raise NotImplementedError

    def load(self) -> None:
        """Move what was uploaded to where graphs read it."""

    def supply(self, arguments: dict[str, Any]) -> None:
        """Amend the model's arguments. This runs inside the pass, so a graph records it."""
        raise NotImplementedError

    def reserve(self) -> int:
        """The bytes to keep back from the KV cache."""
        return 0

    def forget(self) -> None:
        """Drop whatever was computed with the model's weights."""
