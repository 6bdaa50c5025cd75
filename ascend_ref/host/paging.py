# Exported from notebooks/operators/10_attention.md; last synced as 8e9ad7cee01f.
"""Where a task's keys and values lie, and their way from there into the tiles' panels."""

from collections import namedtuple
from typing import Any

from llvmlite import ir

from ascend_ref.host.cpu import CPU
from ascend_ref.host.simd import (
    I32,
    STRIP,
    Function,
    Pointer,
    Site,
    Vector,
    inline,
    load,
    move,
    nothing,
    prefetch,
    primitive,
    routine,
    stack,
    store,
    view,
)
from ascend_ref.host.tiles import FLOAT32, PANEL, Layout
from ascend_ref.host.vectors import floats, splat

LANES, SQUARE = CPU.lanes, PANEL * PANEL
# One KV head of a cache. Its rows are `stride` apart, and only int8 has a scale or an offset.
Cache = namedtuple("Cache", "data stride scale offset")


@inline
def row_of(key: int, table: Pointer, block_size: int, blocks: int) -> int:
    """The cache row of a key. `table` is its request's row of the block table, or None."""
    if table is None:
        return key
    return int(min(max(table[key // block_size], 0), blocks - 1) * block_size + key % block_size)


@inline
def place_of(key: int, high: int, sequel: int, stride: int, pages: Any) -> int:
    """How many elements into the cache a key lies. Those past `high` are the next task's."""
    return int(row_of(key, *pages) * stride if key < high else sequel + (key - high) * stride)


@inline
def restore(values: Vector, scale: Pointer, offset: Pointer, at: int) -> Vector:
    """A panel's width of one key or value as float32, from an int8 cache or any other."""
    result = floats(values)
    if offset is not None:
        result = result + load(offset + at, PANEL)
    if scale is not None:
        result = result * load(scale + at, PANEL)
    return result


def stager(layout: Layout, size: int, stride: int, gap: int) -> Function:
    """Rows of `size` go `stride` apart, and each panel's width of a row `gap` after the last."""
    as_stored = layout.staged.itemsize == 2

    @inline
    def stage(cache: Any, row: int, count: int, soon: int, out: Pointer) -> None:
        """Convert `count` rows, and ask memory for as many from the element `soon` on."""
        source, ahead = cache.data + row * cache.stride, soon - row * cache.stride
        for _ in range(count):
            for at in range(0, size, STRIP):
                prefetch(source + (ahead + at))
            if as_stored:
                move(out, source, size)
            else:
                for at in range(0, size, PANEL):
                    vector = restore(load(source + at, PANEL), cache.scale, cache.offset, at)
                    store(out + at // PANEL * gap, vector)
            source, out = source + cache.stride, out + stride

    return stage


@primitive(nothing)
def transpose(site: Site, source: Any, stride: Any, out: Any) -> None:
    """A square of 32-bit words, from rows `stride` apart into a panel, in registers."""
    builder, register, half = site.builder, ir.VectorType(I32, LANES), LANES // 2

    def place(base: Any, words: Any) -> Any:
        return site.typed(builder.gep(site.typed(base, I32), [words]), register)

    steps = [stride.type(row) for row in range(LANES)]
    rows = [builder.load(place(source, builder.mul(step, stride)), align=4) for step in steps]
    zipped = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [site.pick(a, own, b) for a, b in pairs for own in (zipped[:LANES], zipped[LANES:])]
    for index, row in enumerate(rows):
        builder.store(row, place(out, I32(index * PANEL)), align=4)


def panel_reader(size: int, rope: int, layout: Layout) -> Function:
    width, kind = size + rope, layout.name
    room, words = LANES * width, width // layout.depth
    stage_key, stage_rope = (stager(layout, own, width, PANEL) for own in (size, rope))
    stage_value = stager(FLOAT32, size, PANEL, SQUARE)

    @routine
    def read(
        pages: Any, caches: Any, edge: int, low: int, high: int, sequel: int, keys: Pointer,
        values: Pointer,
    ) -> None:  # fmt: skip
        """Stage the panel that starts at key `edge`, reading only keys from `low` to `high`."""
        rows = stack(room, kind)
        for lane in range(0, PANEL, LANES):
            first = max(edge + lane, low)
            count, skip = min(edge + lane + LANES, high) - first, first - edge - lane
            if count < LANES:  # stale bits would be hidden, but could be slow to multiply
                for at in range(0, LANES * words, LANES):
                    store(view(rows, "int32") + at, splat(0, LANES))
            if count > 0:
                row = row_of(first, *pages)
                soon = place_of(first + 32, high, sequel, caches[0].stride, pages)
                stage_key(caches[0], row, count, soon, rows + skip * width)
                stage_rope(
                    caches[1],
                    row,
                    count,
                    (row + 32) * caches[1].stride,
                    rows + (skip * width + size),
                )
                stage_value(caches[2], row, count, soon, values + (lane + skip) * PANEL)
            for at in range(0, words, LANES):
                transpose(view(rows, "int32") + at, words, keys + (at * PANEL + lane))

    return read
