# Exported from notebooks/operators/10_attention.md; last synced as 4ef52d8d40ac.
"""Attention that reads the paged cache where it lies, a block of keys at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ascend_ref.host.compiler import Kernel
from ascend_ref.host.decoding import few_rows
from ascend_ref.host.launch import RECORDING, launch
from ascend_ref.host.paging import (
    FAR,
    FEW,
    KEYS,
    LOWEST,
    PARTS,
    QUERIES,
    SCORES,
    SHORTEST_PART,
    Cache,
    Job,
    channels,
    place,
    run_of,
    seen_by,
)
from ascend_ref.host.simd import (
    Function,
    Pointer,
    PointerType,
    Site,
    advance,
    inline,
    load,
    prefetch,
    primitive,
    routine,
    stack,
    store,
    view,
)
from ascend_ref.host.tiles import BFLOAT16, FLOAT32, PANEL, ROWS, Layout, multiplier
from ascend_ref.host.vectors import exp, maximum, splat, where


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


@routine
def stage(cache: Any, start: int, stop: int, size: int, out: Pointer) -> None:
    """Convert these keys or values, side by side, for all the rows to share."""
    while start < stop:
        row, run = run_of(cache.table, start, cache.block_size, cache.blocks)
        source = cache.data + row * cache.stride
        for _ in range(min(run, stop - start)):
            for at in range(0, size, PANEL):
                prefetch(source + (16 * cache.stride + at))
                store(out + at, channels(cache, source, at))
            source, out = source + cache.stride, out + size
        start += run


def many_rows(size: int, layout: Layout) -> Function:
    """For prompts. Query rows lie along the lanes, so both products use `linear`'s tiles."""
    multiply, room, block = multiplier(FLOAT32), QUERIES * size, KEYS * size
    score, depth, kind = multiplier(layout), layout.depth, layout.name
    words = size // depth

    @routine
    def attend(job: Any, keys: Any, values: Any) -> None:
        queries, outputs = stack(room, kind), stack(room, "float32")
        key_rows, value_rows = stack(block, kind), stack(block, "float32")
        peaks, weights = stack(QUERIES, "float32"), stack(QUERIES, "float32")
        scores, positions = stack(SCORES, "float32"), stack(QUERIES, "int32")
        for row in range((job.rows + PANEL - 1) // PANEL * PANEL):
            source = job.query + place(job, min(row, job.rows - 1), size)
            lane = queries + (row // PANEL * PANEL * size + row % PANEL * depth)
            peaks[row], weights[row], positions[row] = LOWEST, 0.0, job.position + row // job.group
            store(key_rows, load(source, size))
            store(outputs + row * size, splat(0.0, size))
            for at in range(words):
                view(lane, "int32")[at * PANEL] = view(key_rows, "int32")[at]

        low, high = seen_by(job, 0, job.rows - 1, 0, job.length)
        for edge in range(low // KEYS * KEYS, high, KEYS):
            start, stop = max(edge, low), min(edge + KEYS, high)
            stage(keys, start, stop, size, key_rows)
            stage(values, start, stop, size, value_rows)
            for row in range(0, job.rows, PANEL):
                first, last = seen_by(job, row, row + PANEL - 1, start, stop)
                count, skip, sums = last - first, (first - start) * size, outputs + row * size
                if count <= 0:
                    continue
                idle = view(scores, "int8")  # nothing here is worth prefetching
                for key in range(0, count, ROWS):
                    score(
                        min(ROWS, count - key), key_rows + (skip + key * size), words, 1,
                        queries + row * size, 0, words, scores + key * PANEL, False, idle, 0,
                    )  # fmt: skip
                for key in range(count):
                    store(scores + key * PANEL, load(scores + key * PANEL, PANEL) * job.scale)
                shared = seen_by(job, row + PANEL - 1, row, first, last)  # what every row sees
                if shared[0] > first or shared[1] < last:
                    for key in range(count):
                        ahead = first + key - load(positions + row, PANEL)
                        seen = (ahead <= job.after) & (ahead >= -job.before)
                        own = scores + key * PANEL
                        store(own, where(seen, load(own, PANEL), -math.inf))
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
                value_rows[at] = outputs[lane + at * PANEL]
            store(target, load(value_rows, size) * (1 / weights[row] if weights[row] != 0 else 0.0))

    return attend


@inline
def find_request(totals: Pointer, requests: int, slot: int, chunk: int) -> int:
    """Request r's chunks of queries take the slots from `r + totals[r] // chunk` on."""
    low, high = 0, requests
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if middle + totals[middle] // chunk <= slot else (low, middle)
    return low


@primitive(lambda pointer, _: pointer)
def shift(site: Site, pointer: Any, count: Any) -> Any:
    """`pointer + count`, for a pointer that may be None."""
    return advance(site, pointer, count) if isinstance(site.types[0], PointerType) else None


@functools.cache
def attention_kernel(size: int, layout: Layout) -> Kernel:
    state = size + 16
    (attend_few, merge), attend_many = few_rows(size), many_rows(size, layout)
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

    return Kernel(run, (size, layout.name))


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
    paired = (
        query.dtype == BFLOAT16.staged == torch.bfloat16
    )  # the CPU multiplies bfloat16 as it is
    kernel = attention_kernel(size, BFLOAT16 if paired else FLOAT32)
    for parts in (PARTS, 0) if split else (1,):
        launch(kernel, slots * heads * max(parts, 1), parts, *arguments)
    return output, lse
