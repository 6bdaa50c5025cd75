# Exported from notebooks/operators/10_attention.md; last synced as 867ee707aadf.
"""What an attention task sees: its query rows, their band of keys, and where those lie."""

from collections import namedtuple
from typing import Any

from ascend_ref.host.simd import (
    STRIP,
    Pointer,
    Vector,
    inline,
    load,
)
from ascend_ref.host.tiles import PANEL
from ascend_ref.host.vectors import floats

QUERIES, KEYS = 192, 64  # query rows of a task, and keys that it takes at a time
FEW = 64  # the most query rows that a decoding task has
RUN = KEYS + STRIP  # one row's scores, with room to pad them
THREE_RUNS, SCORES = 3 * RUN, KEYS * PANEL
PARTS, SHORTEST_PART = 8, 512  # how a long history is cut up, for threads to share
FAR, LOWEST = 1 << 29, -1e30  # finite stand-ins for infinity

# One task's view of its request. Row r is query head r % group of token r // group, and that
# token stands at key `position + r // group`.
Job = namedtuple("Job", "query out rows group token_stride position length before after scale")
# One KV head of the cache. `table` is the request's row of the block table, or None.
Cache = namedtuple("Cache", "data table stride block_size blocks scale offset")


@inline
def run_of(table: Pointer, key: int, block_size: int, blocks: int) -> tuple[int, int]:
    """The cache row of a key, and how many keys follow it without a gap."""
    if table is None:
        return key, FAR
    block = min(max(table[key // block_size], 0), blocks - 1)
    return block * block_size + key % block_size, block_size - key % block_size


@inline
def restore(values: Vector, scale: Pointer, offset: Pointer, at: int) -> Vector:
    """A panel's width of one key or value as float32, from an int8 cache or any other."""
    result = floats(values)
    if offset is not None:
        result = result + load(offset + at, PANEL)
    if scale is not None:
        result = result * load(scale + at, PANEL)
    return result


@inline
def channels(cache: Any, row: Pointer, at: int) -> Vector:
    return restore(load(row + at, PANEL), cache.scale, cache.offset, at)


@inline
def place(job: Any, row: int, size: int) -> int:
    return int(row // job.group * job.token_stride + row % job.group * size)


@inline
def seen_by(job: Any, first: int, last: int, start: int, stop: int) -> tuple[int, int]:
    """The part of a range of keys that any row from `first` to `last` sees."""
    low, high = job.position + first // job.group, job.position + last // job.group
    return max(start, low - job.before), min(stop, high + job.after + 1)
