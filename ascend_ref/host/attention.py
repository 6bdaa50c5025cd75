# Exported from notebooks/operators/06_attention.md; last synced as 68442bed5b2a.
"""Attention that reads the paged cache where it lies, a block of keys at a time."""

import functools
import math
from collections import namedtuple
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ascend_ref.host.compiler import Kernel
from ascend_ref.host.launch import RECORDING, launch
from ascend_ref.host.simd import (
    STRIP,
    Function,
    Pointer,
    inline,
    load,
    prefetch,
    routine,
    stack,
    store,
    view,
)
from ascend_ref.host.tiles import FLOAT32, PANEL, ROWS, multiplier
from ascend_ref.host.vectors import exp, floats, fma, largest, maximum, splat, total, where

QUERIES, KEYS = 192, 96  # query rows of a task, and keys that it stages at a time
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
def restore(values: Pointer, scale: Pointer, offset: Pointer, at: int) -> Pointer:
    result = floats(load(values + at, STRIP))
    if offset is not None:
        result = result + load(offset + at, STRIP)
    if scale is not None:
        result = result * load(scale + at, STRIP)
    return result


def stager(size: int) -> Function:
    @routine
    def stage(cache: Any, start: int, stop: int, out: Pointer) -> None:
        """Convert these keys or values to float32, side by side, for all the rows to share."""
        while start < stop:
            row, run = run_of(cache.table, start, cache.block_size, cache.blocks)
            source = cache.data + row * cache.stride
            for _ in range(min(run, stop - start)):
                for at in range(0, size, STRIP):
                    prefetch(view(source + (STRIP * cache.stride + at), "int8"))
                    store(out + at, restore(source, cache.scale, cache.offset, at))
                source, out = source + cache.stride, out + size
            start += run

    return stage


@inline
def place(job: Any, row: int, size: int) -> int:
    return int(row // job.group * job.token_stride + row % job.group * size)


@inline
def seen_by(job: Any, first: int, last: int, start: int, stop: int) -> tuple[int, int]:
    """The part of a range of keys that any row from `first` to `last` sees."""
    low, high = job.position + first // job.group, job.position + last // job.group
    return max(start, low - job.before), min(stop, high + job.after + 1)


def few_rows(size: int, stage: Function) -> tuple[Function, Function]:
    """For decoding. A row's state is its weighted values, its largest score and its weight."""
    state, block = size + 16, STRIP * size

    @routine
    def attend(job: Any, keys: Any, values: Any, part: int, states: Pointer) -> None:
        staged, scores = stack(block, "float32"), stack(FEW_SCORES, "float32")
        low, high = seen_by(job, 0, job.rows - 1, 0, job.length)
        span = max(SHORTEST_PART, (high - low + PARTS - 1) // PARTS)
        low, high = low + part * span, min(high, low + (part + 1) * span)
        for row in range(job.rows):
            own = states + (row * PARTS + part) * state
            own[size], own[size + 1] = LOWEST, 0.0
        for start in range(low, high, STRIP):
            stop = min(start + STRIP, high)
            stage(keys, start, stop, staged)
            for row in range(job.rows):
                query = load(job.query + place(job, row, size), size) * job.scale
                first, last = seen_by(job, row, row, start, stop)
                store(scores + row * STRIP, splat(-math.inf, STRIP))
                for key in range(first - start, last - start):
                    scores[row * STRIP + key] = total(query * load(staged + key * size, size))
            stage(values, start, stop, staged)
            for row in range(job.rows):
                own, weights = states + (row * PARTS + part) * state, scores + row * STRIP
                peak = max(own[size], largest(load(weights, STRIP)))
                fade = largest(exp(splat(own[size] - peak, 1)))
                store(weights, exp(load(weights, STRIP) - peak))
                own[size], own[size + 1] = peak, own[size + 1] * fade + total(load(weights, STRIP))
                for at in range(0, size, 64):
                    sums = load(own + at, 64) * fade if start > low else splat(0.0, 64)
                    for key in range(stop - start):
                        sums = fma(weights[key], load(staged + (key * size + at), 64), sums)
                    store(own + at, sums)

    @routine
    def merge(job: Any, states: Pointer) -> None:
        for row in range(job.rows):
            own, peak, weight = states + row * PARTS * state, LOWEST, 0.0
            for part in range(PARTS):
                peak = max(peak, own[part * state + size])
            sums = splat(0.0, size)
            for _ in range(PARTS):
                if own[size + 1] != 0:
                    fade = largest(exp(splat(own[size] - peak, 1)))
                    sums, weight = fma(fade, load(own, size), sums), weight + fade * own[size + 1]
                own = own + state
            store(job.out + place(job, row, size), sums * (1 / weight if weight != 0 else 0.0))

    return attend, merge


FEW = 64  # the most rows that go one at a time
FEW_SCORES, SCORES = FEW * STRIP, KEYS * PANEL


@inline
def soften(scores: Pointer, count: int, peaks: Pointer, weights: Pointer) -> Pointer:
    """Turn scores into weights against each row's running peak; return how the past fades."""
    old = peak = load(peaks, PANEL)
    for key in range(count):
        peak = maximum(load(scores + key * PANEL, PANEL), peak)
    fade = exp(old - peak)
    sums = load(weights, PANEL) * fade
    for key in range(count):
        weight = exp(load(scores + key * PANEL, PANEL) - peak)
        store(scores + key * PANEL, weight)
        sums = sums + weight
    store(peaks, peak)
    store(weights, sums)
    return fade


def many_rows(size: int, stage: Function) -> Function:
    """For prompts. Query rows lie along the lanes, so both products use `linear`'s tiles."""
    multiply, room, block = multiplier(FLOAT32), QUERIES * size, KEYS * size

    @routine
    def attend(job: Any, keys: Any, values: Any) -> None:
        queries, outputs = stack(room, "float32"), stack(room, "float32")
        key_rows, value_rows = stack(block, "float32"), stack(block, "float32")
        peaks, weights = stack(QUERIES, "float32"), stack(QUERIES, "float32")
        scores, positions = stack(SCORES, "float32"), stack(QUERIES, "int32")
        for row in range((job.rows + PANEL - 1) // PANEL * PANEL):
            source = job.query + place(job, min(row, job.rows - 1), size)
            lane = row // PANEL * PANEL * size + row % PANEL
            peaks[row], weights[row], positions[row] = LOWEST, 0.0, job.position + row // job.group
            for at in range(size):
                queries[lane + at * PANEL], outputs[lane + at * PANEL] = source[at] * job.scale, 0.0
        low, high = seen_by(job, 0, job.rows - 1, 0, job.length)
        for edge in range(low // KEYS * KEYS, high, KEYS):
            start, stop = max(edge, low), min(edge + KEYS, high)
            stage(keys, start, stop, key_rows)
            stage(values, start, stop, value_rows)
            for row in range(0, job.rows, PANEL):
                first, last = seen_by(job, row, row + PANEL - 1, start, stop)
                count, skip, sums = last - first, (first - start) * size, outputs + row * size
                if count <= 0:
                    continue
                idle = view(scores, "int8")  # nothing here is worth prefetching
                for key in range(0, count, ROWS):
                    multiply(
                        min(ROWS, count - key), key_rows + (skip + key * size), size, 1,
                        queries + row * size, 0, size, scores + key * PANEL, False, idle, 0,
                    )  # fmt: skip
                shared = seen_by(job, row + PANEL - 1, row, first, last)  # what every row sees
                if shared[0] > first or shared[1] < last:
                    for key in range(count):
                        ahead = first + key - load(positions + row, PANEL)
                        seen = (ahead <= job.after) & (ahead >= -job.before)
                        score = scores + key * PANEL
                        store(score, where(seen, load(score, PANEL), -math.inf))
                fade = soften(scores, count, peaks + row, weights + row)
                for at in range(size):
                    store(sums + at * PANEL, load(sums + at * PANEL, PANEL) * fade)
                for at in range(0, size, ROWS):
                    multiply(
                        min(ROWS, size - at), value_rows + (skip + at), 1, size,
                        scores, 0, count, sums + at * PANEL, True, idle, 0,
                    )  # fmt: skip
        for row in range(job.rows):
            lane, target = (
                row // PANEL * PANEL * size + row % PANEL,
                job.out + place(job, row, size),
            )
            for at in range(size):
                key_rows[at] = outputs[lane + at * PANEL]
            store(target, load(key_rows, size) * (1 / weights[row] if weights[row] != 0 else 0.0))

    return attend


@inline
def find_request(totals: Pointer, requests: int, slot: int, chunk: int) -> int:
    """Request r's chunks of queries take the slots from `r + totals[r] // chunk` on."""
    low, high = 0, requests
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if middle + totals[middle] // chunk <= slot else (low, middle)
    return low


@inline
def shift(pointer: Pointer, count: int) -> Pointer:
    if pointer is None:
        return None
    return pointer + count


@functools.cache
def attention_kernel(size: int) -> Kernel:
    stage, state = stager(size), size + 16
    (attend_few, merge), attend_many = few_rows(size, stage), many_rows(size, stage)
    room = FEW * PARTS * state

    def run(
        task: int, parts: int, workspace: Pointer, lengths: Pointer, requests: int, slots: int,
        query: Pointer, out: Pointer, group: int, heads: int, scale: float, before: int, after: int,
        keys: Pointer, values: Pointer, table: Pointer, table_stride: int, block_size: int,
        blocks: int, key_scale: Pointer, key_offset: Pointer, value_scale: Pointer,
        value_offset: Pointer,
    ) -> None:  # fmt: skip
        """With `parts` 1 a task does everything. With more it does one part, and with 0 merges."""
        task, part = divmod(task, max(parts, 1))
        (slot, head), chunk = divmod(task, heads), QUERIES // group
        request = find_request(lengths, requests, slot, chunk)
        begin, end, ends = lengths[request], lengths[request + 1], lengths + (requests + 1)
        token = begin + (slot - request - begin // chunk) * chunk
        if token >= end:
            return
        length, origin = ends[request + 1], head * size
        if table is None:
            length, origin = length - ends[request], origin + ends[request] * heads * size
        at, rows = (token * heads + head) * group * size, min(chunk, end - token) * group
        job = Job(
            query + at, out + at, rows, group, heads * group * size, length - (end - token),
            length, before, after, np.float32(scale),
        )  # fmt: skip
        paging, at = (
            (shift(table, request * table_stride), heads * size, block_size, blocks),
            head * size,
        )
        key_cache = Cache(keys + origin, *paging, shift(key_scale, at), shift(key_offset, at))
        value_cache = Cache(
            values + origin, *paging, shift(value_scale, at), shift(value_offset, at)
        )
        if end - begin > 1 and (end - begin) * group > PANEL // 2:
            if parts and not part:
                attend_many(job, key_cache, value_cache)
            return
        states = stack(room, "float32")
        if parts != 1:
            states = workspace + (token * heads * group + head * rows) * PARTS * state
        for index in range(part, part + (PARTS if parts == 1 else min(parts, 1))):
            attend_few(job, key_cache, value_cache, index, states)
        if parts <= 1:
            merge(job, states)

    return Kernel(run, size)


def length_table(totals: Sequence[int], lengths: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.array([0, *totals, 0, *lengths], np.int64))


def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    actual_seq_lengths_kv: Sequence[int],
    actual_seq_lengths: Sequence[int] = (),
    block_table: Tensor | None = None,
    scale: float = 1.0,
    pre_tokens: int = FAR,
    next_tokens: int = FAR,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    out: Sequence[Tensor] = (),
    **options: Any,
) -> tuple[Tensor, Tensor]:
    tokens, size, requests = query.shape[0], query.shape[-1], len(actual_seq_lengths_kv)
    output, lse = out or (query.new_empty(query.shape), query.new_empty(0, dtype=torch.float32))
    if input_layout == "BNSD":
        actual_seq_lengths, sparse_mode = range(1, tokens + 1), 0
    band = {0: (FAR, FAR), 3: (FAR, 0), 4: (min(pre_tokens, FAR), min(next_tokens, FAR))}
    if block_table is None:
        heads, capacity = key.shape[1], key.shape[0]
        paging: tuple[Any, ...] = None, 0, 0, 0
    else:
        heads, capacity = key.shape[2] // size, block_table.shape[1] * key.shape[1]
        paging = block_table.contiguous(), block_table.shape[1], key.shape[1], key.shape[0]
    if RECORDING.graph is None:
        lengths = length_table(actual_seq_lengths, actual_seq_lengths_kv)
        longest = max(actual_seq_lengths_kv)
    else:
        limits = tokens, capacity, block_table is not None
        lengths = RECORDING.graph.add_lengths(actual_seq_lengths, actual_seq_lengths_kv, limits)
        longest = capacity
    group = query.shape[1] // heads
    slots = requests + tokens // (QUERIES // group)
    split = tokens * heads < 32 and longest > SHORTEST_PART  # too few tasks to keep threads busy
    room = tokens * query.shape[1] * PARTS * (size + 16) if split else 0
    names = (f"{a}_antiquant_{b}" for a in ("key", "value") for b in ("scale", "offset"))
    arguments = (
        query.new_empty(room, dtype=torch.float32), lengths, requests, slots, query, output, group,
        heads, float(scale), *band[sparse_mode], key, value, *paging,
        *(None if (x := options.get(name)) is None else x.contiguous() for name in names),
    )  # fmt: skip
    for parts in (PARTS, 0) if split else (1,):
        launch(attention_kernel(size), slots * heads * max(parts, 1), parts, *arguments)
    return output, lse
