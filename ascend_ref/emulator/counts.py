# Exported from notebooks/devices/05_work_in_flight.md; last synced as c6266aa50ca3.
"""What a stretch of code asked of the card, in order."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["launch", "update", "replay", "upload", "download", "wait"]


@dataclass(frozen=True)
class Event:
    """One call from torch_npu into CANN."""

    kind: Kind
    name: str  # CANN's function, such as "aclnnRmsNorm"
    operator: str  # the torch operator behind it, such as "npu_rms_norm"; "" unless computing
    time: float  # time.perf_counter()


@dataclass
class Counts:
    """Events and their totals. Kernels that a graph captures, or updates, are not launches."""

    events: list[Event] = field(default_factory=list)

    def total(self, kind: Kind) -> int:
        return sum(event.kind == kind for event in self.events)

    @property
    def by_name(self) -> Counter[str]:
        """Launches by CANN kernel."""
        return Counter(event.name for event in self.events if event.kind == "launch")

    @property
    def by_operator(self) -> Counter[str]:
        """Launches by the torch operator that made them, which may make several."""
        return Counter(event.operator for event in self.events if event.kind == "launch")

    @property
    def launches(self) -> int:
        return self.total("launch")

    @property
    def updates(self) -> int:
        return self.total("update")

    @property
    def replays(self) -> int:
        return self.total("replay")

    @property
    def uploads(self) -> int:
        return self.total("upload")

    @property
    def downloads(self) -> int:
        return self.total("download")

    @property
    def waits(self) -> int:
        return self.total("wait")

    def __repr__(self) -> str:
        names = "launches", "updates", "replays", "uploads", "downloads", "waits"
        return f"Counts({', '.join(f'{name}={getattr(self, name)}' for name in names)})"
