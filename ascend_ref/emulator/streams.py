# Exported from notebooks/devices/05_work_in_flight.md; last synced as fb044207cac1.
"""Work that a card may not have finished yet, and what the host must wait for to know."""

from collections import defaultdict

import torch

from ascend_ref.emulator.errors import EmulatorError


class Pending:
    """Something queued on a stream, that the host has not yet seen finish."""

    finished = False

    def finish(self) -> None:
        self.finished = True


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


class Upload(Pending):
    """The card may read a pinned source at any time up to the wait, so it must not change."""

    def __init__(self, source: torch.Tensor) -> None:
        self.source, self.sent = source, bytes_of(source)

    def finish(self) -> None:
        super().finish()
        if not torch.equal(bytes_of(self.source), self.sent):
            raise EmulatorError(
                f"A pinned tensor of shape {list(self.source.shape)} was rewritten while its "
                "non-blocking upload could still be in flight. Wait for the copy first."
            )


class Download(Pending):
    """A pinned destination holds nothing useful before the wait. Here it holds poison."""

    def __init__(self, target: torch.Tensor) -> None:
        self.target, self.result = target, target.clone()
        if target.is_floating_point():
            target.fill_(torch.nan)
        elif target.dtype == torch.bool:
            target.logical_not_()
        elif not target.is_complex():
            target.fill_(torch.iinfo(target.dtype).min)

    def finish(self) -> None:
        super().finish()
        with torch.inference_mode():
            self.target.copy_(self.result)


class Streams:
    """The unfinished work behind each stream and event, by CANN handle."""

    def __init__(self) -> None:
        self.queues: defaultdict[int, list[Pending]] = defaultdict(list)

    def unfinished(self, handle: int) -> list[Pending]:
        self.queues[handle] = [work for work in self.queues[handle] if not work.finished]
        return self.queues[handle]

    def add(self, stream: int, kind: type[Upload | Download], tensor: torch.Tensor) -> None:
        with torch.inference_mode():
            self.unfinished(stream).append(kind(tensor))

    def record(self, event: int, stream: int) -> None:
        """An event stands for the work that was on its stream when it was recorded."""
        self.queues[event] = list(self.unfinished(stream))

    def follow(self, stream: int, event: int) -> None:
        """A stream that waits for an event cannot finish before that event's work."""
        known = self.unfinished(stream)
        known += [work for work in self.unfinished(event) if work not in known]

    def finish(self, handle: int) -> None:
        for work in self.unfinished(handle):
            work.finish()
        self.queues.pop(handle, None)

    def finish_all(self) -> None:
        for handle in list(self.queues):
            self.finish(handle)
