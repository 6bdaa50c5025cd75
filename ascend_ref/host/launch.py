# Exported from notebooks/operators/06_launches.md; last synced as fe82e5968b61.
"""Running kernels: a launch is a record of integers, and a team of threads works through a list."""

import ctypes
import functools
import os
import platform
import threading
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba.core import types
from torch import Tensor

from ascend_ref.host.compiler import Kernel
from ascend_ref.host.simd import (
    I32,
    I64,
    Pointer,
    Site,
    address,
    inline,
    nothing,
    primitive,
    stack,
)


@primitive(lambda _: types.int64)
def peek(site: Site, counter: Any) -> Any:
    return site.builder.load_atomic(site.typed(counter, I64), "acquire", 8)


@primitive(lambda *_: types.int64)
def increase(site: Site, counter: Any, amount: Any) -> Any:
    """Add atomically, and return the old value."""
    return site.builder.atomic_rmw("add", site.typed(counter, I64), amount, "acq_rel")


@primitive(lambda *_: types.boolean)
def exchange(site: Site, counter: Any, old: Any, new: Any) -> Any:
    """Store `new` if the counter still holds `old`, and say whether it did."""
    outcome = site.builder.cmpxchg(site.typed(counter, I64), old, new, "acq_rel", "acquire")
    return site.builder.extract_value(outcome, 1)


@primitive(nothing)
def call(site: Site, function: Any, *values: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    site.builder.call(site.builder.inttoptr(function, kind.as_pointer()), values)


@primitive(nothing)
def pause(site: Site) -> None:
    if platform.machine() == "x86_64":
        site.call("llvm.x86.sse2.pause", ir.VoidType())


@primitive(nothing)
def give_way(site: Site) -> None:
    site.call("sched_yield", I32)


LINE, MOST_THREADS = 16, 256  # counters stand 128 bytes apart, so that none shares a cache line
BOARD = LINE * (MOST_THREADS + 2)


@inline
def drain(cursor: Pointer, start: int, stop: int, record: Pointer, first: int) -> int:
    """Run the tasks left in one thread's share of a launch, and count those that were ours."""
    finished = 0
    while True:
        seen = peek(cursor)
        ticket = max(seen, start)
        if ticket >= stop:
            return finished
        if exchange(cursor, seen, ticket + 1):
            call(record[0], record + 3, ticket - first)
            finished += 1


@Kernel
def work(_: int, record: Pointer, launches: int, threads: int, board: Pointer) -> None:
    """One thread's part. Tasks are numbered through the whole list, so no counter is reset."""
    me, done, first = increase(board, 1), board + LINE, 0
    for _ in range(launches):
        tasks = record[1]
        for turn in range(threads):
            if peek(done) >= first + tasks:
                break
            owner = (me + turn) % threads
            start = first + (tasks * owner + threads - 1) // threads
            stop = first + (tasks * (owner + 1) + threads - 1) // threads
            finished = drain(done + LINE * (owner + 1), start, stop, record, first)
            if finished:
                increase(done, finished)
        first, record, spins = first + tasks, record + (3 + record[2]), 0
        while peek(done) < first:
            spins += 1
            pause()
            if spins > 500:  # whoever holds the last task may be waiting for this very core
                give_way()


@Kernel
def lead(threads: int, records: Pointer, launches: int, worker: int, parallel: int) -> None:
    """Called with the number of threads in place of a task."""
    board, row = stack(BOARD, "int64"), stack(4, "int64")
    threads = min(threads, MOST_THREADS) if parallel and (launches > 1 or records[1] > 1) else 1
    for counter in range(threads + 2):
        board[counter * LINE] = 0
    row[0], row[1], row[2], row[3] = address(records), launches, threads, address(board)
    if threads > 1:
        call(parallel, worker, row, threads, 0)
    else:
        call(worker, row, 0)


@functools.cache
def runner() -> Callable[[bytes, int], None]:
    """A function that runs some records on torch's own OpenMP threads, without the GIL."""
    found = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    parallel = ctypes.cast(found, ctypes.c_void_p).value or 0 if found else 0
    worker = work[torch.int64, int, int, torch.int64].address
    entry = lead[torch.int64, int, int, int].address
    start = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(entry)
    numbers = [(name, ctypes.c_int64) for name in ("launches", "worker", "parallel")]

    class Row(ctypes.Structure):
        _fields_ = [("records", ctypes.c_char_p), *numbers]

    return lambda records, launches: start(
        ctypes.byref(Row(records, launches, worker, parallel)), torch.get_num_threads()
    )


class Recording(threading.local):
    graph: Any = None  # the `HostGraph` that this thread is capturing


RECORDING = Recording()


def launch(kernel: Kernel, tasks: int, *arguments: Tensor | float | None) -> None:
    """Run `kernel(task, *arguments)` for each task, or record that in the graph being captured."""
    kinds: list[Any] = []
    values: list[float] = []
    for argument in arguments:
        if type(argument) is int:  # most are, and this test is much the quickest
            kinds.append(int)
            values.append(argument)
        elif isinstance(argument, Tensor):
            kinds.append(argument.dtype)
            values.append(pointer := argument.data_ptr())
            if not argument.is_cpu or (not pointer and argument.numel()):
                raise ValueError("a kernel takes ordinary tensors, all on the CPU")
        else:
            kinds.append(type(argument))
            values.append(argument or 0)
    compiled = kernel[tuple(kinds)]
    record = compiled.record.pack(compiled.address, tasks, len(values), *values)
    if RECORDING.graph is None:
        runner()(record, 1)
    else:
        RECORDING.graph.add_launch(record, arguments)


def invariant() -> bool:
    """Whether to give up any faster route that makes a row's bits depend on the other rows."""
    return bool(int(os.environ.get("VLLM_BATCH_INVARIANT", "0")))


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def share(rows: int, width: int) -> tuple[int, int, int]:
    """Tasks, rows in each, and rows: a task must outweigh the cost of handing it out."""
    each = max(4096 // (width + 1) + 1, rows // 64)
    return ceil_div(rows, each), each, rows


@inline
def rows_of(task: int, each: int, rows: int) -> range:
    return range(task * each, min((task + 1) * each, rows))
