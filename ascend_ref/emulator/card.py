# Exported from notebooks/devices/05_work_in_flight.md; last synced as 532768d79387.
"""The pretend card's state. It hears of each launch, copy and wait from the placeholder CANN."""

import atexit
import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ascend_ref.emulator.counts import Counts, Event, Kind
from ascend_ref.emulator.errors import EmulatorError
from ascend_ref.emulator.streams import Streams

Observer = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_size_t] * 4)
COPY_KINDS: dict[int, Kind] = {1: "upload", 2: "download"}  # aclrtMemcpyKind
FAILED = 100000  # ACL_ERROR_INVALID_PARAM


@dataclass
class Call:
    """What the real adapter of one torch operator has asked of CANN so far."""

    operator: str
    worked: bool = False
    error: EmulatorError | None = None  # why CANN refused, which some adapters do not pass on
    in_flight: dict[Kind, int] = field(default_factory=dict)  # copies, and the stream of each


class Local(threading.local):
    call: Call | None = None


@dataclass
class Gate:
    """A place where work stops until an `ExternalEvent` is recorded."""

    is_open: bool = False


Task = Callable[[], object] | Gate


class Card:
    """Runs tasks in the order they were launched, and keeps the books."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self.computing = self.connected = False
        self.counters: list[Counts] = []
        self.local = Local()
        self.streams = Streams()
        self.backlog: deque[Task] = deque()  # empty, unless a closed gate is at its head
        self.lock = threading.RLock()
        self.tape: list[Task] | None = None  # where launches go during capture or update
        self.capture_stream: int | None = None
        self.observer = Observer(self.hear)
        atexit.register(self.connect, never=True)  # CANN outlives the interpreter

    def connect(self, never: bool = False) -> None:
        """Have CANN call us only when there is something to do, so that timing sees none of it."""
        self.connected = not never and (self.computing or bool(self.counters))
        address = ctypes.cast(self.observer, ctypes.c_void_p).value if self.connected else None
        ctypes.c_void_p.in_dll(self.library, "observer").value = address
        ctypes.c_int.in_dll(self.library, "computing").value = self.computing

    def submit(self, *tasks: Task) -> None:
        """Run `tasks` after all earlier ones, as far as the first closed gate."""
        with self.lock:
            self.backlog.extend(tasks)
            try:
                while self.backlog:
                    task = self.backlog[0]
                    if isinstance(task, Gate) and not task.is_open:
                        return
                    self.backlog.popleft()
                    if not isinstance(task, Gate):
                        task()
            except BaseException:
                self.backlog.clear()
                raise

    def enqueue(self, task: Task) -> None:
        """Record `task` in the graph being captured, or else run it."""
        if self.tape is not None:
            self.tape.append(task)
        elif self.computing:
            self.submit(task)

    def note(self, kind: Kind, name: str) -> None:
        call = self.local.call
        for counts in self.counters:
            counts.events.append(
                Event(kind, name, call.operator if call else "", time.perf_counter())
            )

    def hear(self, function: bytes, first: int, second: int, *_: int) -> int:
        """An exception cannot cross C. It becomes a CANN error, which torch_npu raises again."""
        try:
            self.handle(function.decode(), first, second)
        except EmulatorError as error:
            if self.local.call:
                self.local.call.error = error
            self.explain(error)
            return FAILED
        return 0

    def explain(self, error: Exception) -> None:
        (ctypes.c_char * 2048).in_dll(self.library, "message").value = str(error).encode()[:2047]

    def handle(self, name: str, first: int, second: int) -> None:
        if name.startswith(("aclnn", "aclop")) or ("Memset" in name and self.local.call):
            self.launch("launch", name)
        elif name == "aclrtMemcpyAsync":
            kind = COPY_KINDS.get(first, "launch")
            self.launch(kind, name)
            if self.local.call and second and kind != "launch":  # a blocking copy has no stream
                self.local.call.in_flight[kind] = second
        elif name.startswith("aclrtSynchronize"):
            self.wait(name, None if "Device" in name else first)
        elif name in ("aclrtQueryEventStatus", "aclrtStreamQuery"):
            self.streams.finish(first)  # the answer was yes
        elif name == "aclrtRecordEvent":
            self.submit(partial(self.streams.record, first, second))
        elif name == "aclrtStreamWaitEvent":
            self.submit(partial(self.streams.follow, first, second))
        elif name == "aclmdlRIExecuteAsync":
            self.note("replay", name)
        elif name == "aclmdlRICaptureTaskUpdateEnd":
            self.note("update", name)

    def launch(self, kind: Kind, name: str) -> None:
        if self.local.call:
            self.local.call.worked = True
        elif self.computing and kind == "launch":
            raise EmulatorError(f"{name} was launched by no operator that the emulator knows.")
        if self.tape is None:
            self.note(kind, name)

    def wait(self, name: str, handle: int | None) -> None:
        # The first random operator of a capture sets up its generator, on another stream.
        elsewhere = self.local.call is not None and handle != self.capture_stream
        if self.capture_stream is not None and not elsewhere:
            raise EmulatorError("The host waited for the card during graph capture.")
        with self.lock:
            if self.backlog:
                self.backlog.clear()
                raise EmulatorError(
                    "A card would hang here: a replayed graph is waiting for an ExternalEvent. "
                    "Update the graph's attention, and record each event, once for each replay."
                )
        self.note("wait", name)
        if self.local.call:
            self.local.call.in_flight.clear()
        if handle is None:
            self.streams.finish_all()
        else:
            self.streams.finish(handle)
