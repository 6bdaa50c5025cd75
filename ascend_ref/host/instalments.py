# Exported from notebooks/operators/10_attention.md; last synced as 2d1fd8c4f1f5.
"""Attention over one part of a history, a panel of keys at a time, and the merging of parts."""

import functools
import math
from collections import namedtuple
from typing import Any

from ascend_ref.host.paging import SQUARE, panel_reader, place_of
from ascend_ref.host.simd import (
    STRIP,
    Function,
    Pointer,
    Vector,
    inline,
    load,
    prefetch,
    routine,
    stack,
    store,
    unrolled,
    view,
)
from ascend_ref.host.tiles import FLOAT32, PANEL, ROWS, Layout
from ascend_ref.host.vectors import exp, fma, largest, splat, where


@inline
def begin(row: int, sums: Pointer, out: Pointer, fades: Pointer) -> None:
    past = splat(0.0, PANEL) if fades is None else load(out + row * PANEL, PANEL) * fades[row]
    store(sums + row * PANEL, past)


@inline
def finish(row: int, sums: Pointer, out: Pointer) -> None:
    store(out + row * PANEL, load(sums + row * PANEL, PANEL))


def tile(layout: Layout, rows: int, stride: int, fetched: int) -> Function:
    expand, multiply_add, room = layout.expand, layout.multiply_add, rows * PANEL
    step, unit = PANEL * layout.depth, "float32" if layout is FLOAT32 else "int32"

    @inline
    def add(row: int, sums: Pointer, x: Pointer, vector: Vector) -> None:
        own = sums + row * PANEL
        store(own, multiply_add(x[row * stride], vector, load(own, PANEL)))

    begin_all, add_all, finish_all = (unrolled(rows, body) for body in (begin, add, finish))

    @inline
    def run(
        x: Pointer, panel: Pointer, steps: int, out: Pointer, fades: Pointer, soon: Pointer,
        pace: int,
    ) -> None:  # fmt: skip
        sums = stack(room, "float32")
        begin_all(sums, out, fades)
        for index in range(steps):
            for line in range(0, step, STRIP):
                row, at = divmod(index * step + line, fetched)
                prefetch(soon + (row * pace + at))
            add_all(sums, view(x, unit) + index, expand(panel + index * step, 0))
        finish_all(sums, out)

    return run


@inline
def height(left: int) -> int:
    """How many of the rows that are left the next tile takes."""
    return 3 if left == 5 else 4 if 7 <= left <= 8 else min(left, ROWS)


@functools.cache
def tiles(layout: Layout, stride: int, fetched: int) -> Function:
    one, two, three, four, six = (tile(layout, rows, stride, fetched) for rows in (1, 2, 3, 4, 6))

    @routine
    def multiply(rows: int, *arguments: Any) -> None:
        if rows == 6:
            six(*arguments)
        elif rows == 4:
            four(*arguments)
        elif rows == 3:
            three(*arguments)
        elif rows == 2:
            two(*arguments)
        else:
            one(*arguments)

    return multiply


PART, LOWEST, TILE = 512, -1e30, ROWS * PANEL

# Row r of a task stands at key `positions[r]`, and sees `before` keys back and `after` ahead.
# Between them, the rows see the keys from `low` to `high`.
Job = namedtuple("Job", "queries positions rows before after low high scale sequel")


@routine
def clear(state: Pointer, rows: int, slabs: int) -> None:
    for row in range(rows):
        state[row] = LOWEST
    for row in range(rows, rows * slabs):
        store(state + row * PANEL, splat(0.0, PANEL))


@routine
def merge(state: Pointer, part: Pointer, rows: int, slabs: int) -> None:
    for row in range(rows):
        peak = max(state[row], part[row])
        ours = largest(exp(splat(state[row] - peak, 1)))
        theirs, state[row] = largest(exp(splat(part[row] - peak, 1))), peak
        for slab in range(1, slabs):
            at = (slab * rows + row) * PANEL
            store(state + at, fma(load(state + at, PANEL), ours, load(part + at, PANEL) * theirs))


@inline
def soften(
    job: Any, top: int, rows: int, edge: int, scores: Pointer, state: Pointer, fades: Pointer,
    lanes: Pointer,
) -> None:  # fmt: skip
    """Turn a tile's scores into weights, and say how each row's past fades."""
    for row in range(rows):
        own, at = scores + row * PANEL, job.positions[top + row] - edge
        start, stop = at - job.before, min(at + job.after + 1, job.high - edge)
        scaled = load(own, PANEL) * job.scale
        if start > 0 or stop < PANEL:
            seen = (load(lanes, PANEL) >= start) & (load(lanes, PANEL) < stop)
            scaled = where(seen, scaled, -math.inf)
        store(own, scaled)
        old = state[top + row]
        state[top + row] = peak = max(old, largest(scaled))
        fades[row] = old - peak
    store(fades, exp(load(fades, 8)))
    for row in range(rows):
        own, weight = scores + row * PANEL, state + (job.rows + top + row) * PANEL
        store(own, exp(load(own, PANEL) - state[top + row]))
        store(weight, fma(load(weight, PANEL), fades[row], load(own, PANEL)))


def part_attender(size: int, rope: int, layout: Layout) -> Function:
    width, slabs, kind = size + rope, 2 + size // PANEL, layout.name
    words, key_room, value_room = width // layout.depth, width * PANEL, size * PANEL
    read = panel_reader(size, rope, layout)
    score, add = tiles(layout, words, size), tiles(FLOAT32, PANEL, size)

    @routine
    def attend(job: Any, pages: Any, caches: Any, part: int, state: Pointer) -> None:
        keys, values = stack(key_room, kind), stack(value_room, "float32")
        scores, fades, lanes = stack(TILE, "float32"), stack(8, "float32"), stack(PANEL, "int32")
        for lane in range(PANEL):
            lanes[lane], fades[lane % 8] = lane, 0.0
        clear(state, job.rows, slabs)
        start, stop = max(part * PART, job.low // PANEL * PANEL), min((part + 1) * PART, job.high)
        for edge in range(start, stop, PANEL):
            read(pages, caches, edge, job.low, job.high, job.sequel, view(keys, "int32"), values)
            pace = caches[0].stride

            soon = place_of(min(edge + PANEL, job.high), job.high, job.sequel, pace, pages)
            top = rows = 0
            while (top := top + rows) < job.rows:
                rows, queries = height(job.rows - top), job.queries + top * width
                first = max(job.positions[top] - job.before - edge, 0)
                last = min(job.positions[top + rows - 1] + job.after + 1, job.high) - edge
                count = min(last, PANEL) - first
                if count <= 0:
                    continue
                score(rows, queries, keys, words, scores, None, caches[0].data + soon, pace)
                soften(job, top, rows, edge, scores, state, fades, lanes)
                for at in range(slabs - 2):
                    add(
                        rows, scores + first, values + (at * SQUARE + first * PANEL), count,
                        state + ((at + 2) * job.rows + top) * PANEL, fades,
                        caches[2].data + (soon + at * SQUARE // size * pace), pace,
                    )  # fmt: skip
                pace = 0  # one tile has asked for them all

    return attend
