# Exported from notebooks/devices/06_emulated_graphs.md; last synced as 362d911acdb7.
"""Capture, update and replay: torch_npu's own methods, each followed by the emulator's part."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch

from ascend_ref.emulator.card import Card, Gate, Task
from ascend_ref.emulator.errors import EmulatorError
from ascend_ref.emulator.kernels import Step
from ascend_ref.emulator.streams import Pending


@dataclass
class Recording:
    """What one graph captured."""

    tasks: list[Task] = field(default_factory=list)
    complete: bool = False  # it was captured while the emulator computed
    pool: list[range] = field(default_factory=list)  # addresses that the graph itself keeps
    last_replay: Pending | None = None


@dataclass
class Group:
    """A run of captured kernels that an update may replace."""

    recording: Recording
    tasks: list[Task] = field(default_factory=list)

    def __call__(self) -> None:
        for task in self.tasks:
            assert not isinstance(task, Gate)
            task()


def steps(tasks: list[Task]) -> Iterator[Step]:
    for task in tasks:
        if isinstance(task, Group):
            yield from steps(task.tasks)
        elif isinstance(task, Step):
            yield task


def refuse_freed_memory(recording: Recording) -> None:
    """A graph holds addresses, not tensors. Outside its pool, their owners must be alive."""
    for step in steps(recording.tasks):
        step.memory = [m for m in step.memory if not any(m[0] in part for part in recording.pool)]
        for address, owner in step.memory:
            storage = owner()
            if storage is None or storage.data_ptr() != address:
                raise EmulatorError(
                    f"This graph's {step.name} uses a tensor that has been freed since capture. "
                    "A card would replay over whatever is there now. Keep the tensor alive."
                )


class Graphs:
    """The emulator's part of each graph call. A method runs after the real one of its name."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self.npu = torch.get_device_module("npu")
        self.recordings: weakref.WeakKeyDictionary[object, Recording] = weakref.WeakKeyDictionary()
        self.groups: weakref.WeakKeyDictionary[object, Group] = weakref.WeakKeyDictionary()
        self.gates: weakref.WeakKeyDictionary[object, Gate] = weakref.WeakKeyDictionary()
        self.recording = Recording()  # the latest
        self.group = Group(self.recording)

    def capture_begin(self, _: None, graph: Any, *args: Any, **kwargs: Any) -> None:
        self.recording = self.recordings[graph] = Recording(complete=self.card.computing)
        self.card.tape = self.recording.tasks
        self.card.capture_stream = self.npu.current_stream().npu_stream

    def capture_end(self, _: None, graph: Any) -> None:
        self.card.tape = self.card.capture_stream = None
        if self.recording.complete:
            self.recording.pool = [
                range(segment["address"], segment["address"] + segment["total_size"])
                for segment in self.npu.memory_snapshot()
                if tuple(segment["segment_pool_id"]) == tuple(graph.pool())
            ]

    def replay(self, _: None, graph: Any) -> None:
        recording = self.recordings.get(graph) or Recording()
        if not self.card.computing:
            return
        if not recording.complete:
            raise EmulatorError("This graph was captured while the emulator was not computing.")
        refuse_freed_memory(recording)
        stream = self.npu.current_stream().npu_stream
        self.card.submit(*recording.tasks, partial(self.replayed, recording, stream))

    def replayed(self, recording: Recording, stream: int) -> None:
        recording.last_replay = Pending()
        self.card.streams.unfinished(stream).append(recording.last_replay)

    def graph_task_group_begin(self, _: None, stream: Any) -> None:
        self.group = Group(self.recording)
        self.recording.tasks.append(self.group)
        self.card.tape = self.group.tasks

    def graph_task_group_end(self, handle: Any, stream: Any) -> None:
        self.groups[handle] = self.group
        self.card.tape = self.recording.tasks

    def graph_task_update_begin(self, _: None, stream: Any, handle: Any) -> None:
        self.group = self.groups.get(handle) or Group(Recording())
        last = self.group.recording.last_replay
        waited_for = self.card.streams.unfinished(stream.npu_stream)
        if last and not last.finished and last not in waited_for:
            self.npu.graph_task_update_end(stream)
            raise EmulatorError(
                "This graph's previous replay could still be running, and an update would race "
                "with it. Make the update's stream, or the host, wait for that replay first."
            )
        self.card.tape = []

    def graph_task_update_end(self, _: None, stream: Any) -> None:
        new, self.card.tape = self.card.tape, None
        if new is None or not (self.card.computing and self.group.recording.complete):
            return
        before, after = ([step.name for step in steps(tasks)] for tasks in (self.group.tasks, new))
        if before != after:
            raise EmulatorError(f"An update may not turn the captured {before} into {after}.")
        self.group.tasks = new

    def wait(self, _: None, event: Any, stream: Any = None) -> None:
        self.card.enqueue(self.gates.setdefault(event, Gate()))

    def reset(self, _: None, event: Any, stream: Any = None) -> None:
        self.card.enqueue(partial(setattr, self.gates.setdefault(event, Gate()), "is_open", False))

    def record(self, _: None, event: Any, stream: Any = None) -> None:
        self.gates.setdefault(event, Gate()).is_open = True
        self.card.submit()


def followed_by(card: Card, real: Callable[..., Any], extra: Callable[..., None]) -> Any:
    @wraps(real)
    def both(*args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        if card.connected:
            extra(result, *args, **kwargs)
        return result

    return both


def patch_graphs(card: Card) -> None:
    graphs = Graphs(card)
    npu = graphs.npu
    functions = [f"graph_task_{a}_{b}" for a in ("group", "update") for b in ("begin", "end")]
    for owner, names in [
        (npu.NPUGraph, ["capture_begin", "capture_end", "replay"]),
        (npu.ExternalEvent, ["wait", "reset", "record"]),
        (npu, functions),
        (npu.graphs, functions),  # where automatic capture finds them
    ]:
        for name in names:
            setattr(owner, name, followed_by(card, getattr(owner, name), getattr(graphs, name)))
