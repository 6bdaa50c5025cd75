# Exported from notebooks/operators/10_attention.md; last synced as 673f771c2025.
"""Attention for a few query rows, which reads each key once, straight from the cache."""

import math
from typing import Any

from ascend_ref.host.paging import (
    FEW,
    KEYS,
    LOWEST,
    PARTS,
    RUN,
    SHORTEST_PART,
    THREE_RUNS,
    channels,
    place,
    run_of,
    seen_by,
)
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
)
from ascend_ref.host.tiles import PANEL
from ascend_ref.host.vectors import exp, fma, largest, maximum, splat, total


def row_loops(size: int, rows: int) -> tuple[Function, Function]:
    """Loops over a run of keys, in place, for 1 to 3 rows that share each conversion."""
    room, width, stride = rows * 2 * PANEL, min(64, 2 * PANEL), PARTS * (size + 16)

    @inline
    def score(
        cache: Any, key: Pointer, count: int, queries: Pointer, out: Pointer, soon: Pointer
    ) -> None:
        sums = stack(room, "float32")
        for index in range(count):
            for at in range(0, size, STRIP):
                prefetch(key + (8 * cache.stride + at))
                prefetch(soon + at)
            for at in range(0, size, PANEL):
                vector = channels(cache, key, at)
                for row in range(rows):
                    own, query = sums + row * PANEL, load(queries + (row * size + at), PANEL)
                    store(own, fma(query, vector, load(own, PANEL)) if at else query * vector)
            for row in range(rows):
                out[row * RUN + index] = total(load(sums + row * PANEL, PANEL))
            key, soon = key + cache.stride, soon + cache.stride

    @inline
    def add(
        cache: Any, value: Pointer, count: int, weights: Pointer, out: Pointer, soon: Pointer
    ) -> None:
        sums = stack(room, "float32")
        for start in range(0, size, width):
            for row in range(rows):
                store(sums + row * width, load(out + (row * stride + start), width))
            for index in range(count):
                for at in range(0, width, STRIP):
                    prefetch(soon + (index * cache.stride + start + at))
                for at in range(0, width, PANEL):
                    vector = channels(cache, value + index * cache.stride, start + at)
                    for row in range(rows):
                        own = sums + (row * width + at)
                        store(own, fma(weights[row * RUN + index], vector, load(own, PANEL)))
            for row in range(rows):
                store(out + (row * stride + start), load(sums + row * width, width))

    return score, add


def by_rows(one: Function, two: Function, three: Function) -> Function:
    @inline
    def choose(rows: int, *arguments: Any) -> None:
        if rows >= 3:
            three(*arguments)
        elif rows == 2:
            two(*arguments)
        else:
            one(*arguments)

    return choose


@inline
def absorb(scores: Pointer, first: int, last: int, count: int, state: Pointer) -> float:
    """Turn one row's scores into weights, counting only some; return how its past fades."""
    for key in range(min(first, count)):
        scores[key] = -math.inf
    for key in range(max(last, 0), count):
        scores[key] = -math.inf
    store(scores + count, splat(-math.inf, STRIP))
    peaks, sums = splat(state[0], STRIP), splat(0.0, STRIP)
    for key in range(0, count, STRIP):
        peaks = maximum(load(scores + key, STRIP), peaks)
    peak = largest(peaks)
    for key in range(0, count, STRIP):
        store(scores + key, exp(load(scores + key, STRIP) - peak))
        sums = sums + load(scores + key, STRIP)
    fade: float = largest(exp(splat(state[0] - peak, 1)))
    state[0], state[1] = peak, state[1] * fade + total(sums)
    return fade


def few_rows(size: int) -> tuple[Function, Function]:
    """For decoding. A row's state is its weighted values, its largest score and its weight."""
    score, add = (by_rows(*f) for f in zip(*(row_loops(size, n) for n in (1, 2, 3)), strict=True))
    state, room = size + 16, FEW * size

    @routine
    def attend(job: Any, keys: Any, values: Any, part: int, states: Pointer) -> None:
        queries, scores = stack(room, "float32"), stack(THREE_RUNS, "float32")
        low, high = seen_by(job, 0, job.rows - 1, 0, job.length)
        span = max(SHORTEST_PART, (high - low + PARTS * KEYS - 1) // (PARTS * KEYS) * KEYS)
        start, high = low + part * span, min(high, low + (part + 1) * span)
        for row in range(job.rows):
            own = states + (row * PARTS + part) * state
            own[size], own[size + 1] = LOWEST, 0.0
            if start < high:
                store(own, splat(0.0, size))
                store(
                    queries + row * size, load(job.query + place(job, row, size), size) * job.scale
                )
        while start < high:
            at, count = run_of(keys.table, start, keys.block_size, keys.blocks)
            count = min(count, KEYS, high - start)
            key, value = keys.data + at * keys.stride, values.data + at * keys.stride
            at = run_of(keys.table, min(start + count, high - 1), keys.block_size, keys.blocks)[0]
            for top in range(0, job.rows, 3):
                rows, own = min(3, job.rows - top), states + (top * PARTS + part) * state
                score(rows, keys, key, count, queries + top * size, scores, value)
                for row in range(rows):
                    first, last = seen_by(job, top + row, top + row, start, start + count)
                    sums, weights = own + row * PARTS * state, scores + row * RUN
                    fade = absorb(weights, first - start, last - start, count, sums + size)
                    store(sums, load(sums, size) * fade)
                soon = keys.data + at * keys.stride if start + count < high else value
                add(rows, values, value, count, scores, own, soon)
            start += count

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
