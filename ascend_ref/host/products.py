# Exported from notebooks/operators/09_products.md; last synced as 64739d47410c.
"""Matrix products: stage the rows, walk the panels tile by tile, scale and store the sums."""

import functools
from collections import namedtuple
from typing import Any

import torch
from numba.core import types
from torch import Tensor

from ascend_ref.host.compiler import Kernel
from ascend_ref.host.cpu import CPU
from ascend_ref.host.launch import RECORDING, ceil_div, invariant, launch, rows_of, share
from ascend_ref.host.packing import LAYOUTS, PackedWeight, extent, panels_of
from ascend_ref.host.simd import (
    STRIP,
    Function,
    Pointer,
    Site,
    Vector,
    inline,
    load,
    prefetch,
    primitive,
    routine,
    stack,
    store,
    view,
)
from ascend_ref.host.tiles import (
    BFLOAT16,
    FACTORS,
    FLOAT32,
    PAIRED,
    PANEL,
    ROWS,
    W4A16,
    Layout,
    multiplier,
    nibble_shift,
)
from ascend_ref.host.vectors import floats, fma, splat, total

TALLEST = 24 * ROWS  # the most rows of a task
BLOCK = TALLEST * PANEL
RESTORED = 1 << 18  # the most float32 weights that a task holds
AHEAD = 4096  # bytes that memory should be asked for before they are needed


@Kernel
def stage_rows(
    task: int, each: int, rows: int, length: int, x: Pointer, gap: int, out: Pointer,
    stride: int, group: int, totals: Pointer, factors: Pointer,
) -> None:  # fmt: skip
    """Convert x once, padded with zeros, and add up each group of it for the offsets' sake."""
    groups = (length + group - 1) // group
    for row in rows_of(task, each, rows):
        for index in range(groups):
            sums = splat(0.0, STRIP)
            for k in range(index * group, min((index + 1) * group, length), STRIP):
                values = load(x + (row * gap + k), STRIP, length - k)
                sums = sums + floats(values)
                if factors is not None:
                    values = values * load(factors, STRIP)
                store(out + (row * stride + k), values)
            if totals is not None:
                totals[row * groups + index] = total(sums)


@inline
def rescale(
    sums: Vector, excess: int, totals: Pointer, group: int, whole_bias: Pointer, scale: Pointer,
    offset: Pointer, at: int, left: int,
) -> Vector:  # fmt: skip
    """From one group's sums of quantized products to real values. Integers stay exact."""
    if whole_bias is not None:
        sums = sums + load(whole_bias + at, PANEL, left)
    if totals is not None:
        sums = sums - excess * totals[group]
    y = floats(sums)
    if offset is not None:
        y = fma(load(offset + at, PANEL, left), totals[group], y)
    if scale is not None:
        y = y * load(scale + at, PANEL, left)
    return y


@inline
def fetch_scales(scales: Pointer, at: int, columns: int) -> None:
    """A panel's groups lie a row apart, too far for the CPU to guess. Ask for those to come."""
    if scales is not None:
        for ahead in (PANEL, 6 * columns):
            prefetch(scales + (at + ahead))
            prefetch(scales + (at + ahead + PANEL // 2))


@inline
def plus(y: Vector, source: Pointer, at: int, left: int) -> Vector:
    return y if source is None else y + load(source + at, PANEL, left)


@inline
def times(y: Vector, row_scale: Pointer, row: int) -> Vector:
    return y if row_scale is None else y * row_scale[row]


Ending = namedtuple(
    "Ending", "out stride columns groups addend bias totals scale offset whole_bias row_scale"
)


@inline
def settle(
    end: Any, excess: int, sums: Pointer, earlier: Pointer, m: int, n: int, index: int
) -> None:
    """Deal with the sums of group `index`, for the cell at row m and column n."""
    at, left, place = index * end.columns + n, end.columns - n, m * end.stride + n
    y = rescale(
        load(sums, PANEL), excess, end.totals, m * end.groups + index, end.whole_bias, end.scale,
        end.offset, at, left,
    )  # fmt: skip
    if index:
        y = y + load(earlier, PANEL)
    if index + 1 < end.groups:
        store(earlier, y)
    else:
        y = plus(times(y, end.row_scale, m), end.bias, n, left)
        store(end.out + place, plus(y, end.addend, place, left), left)


@primitive(lambda test, given, absent: absent if test == types.none else given)
def either(site: Site, _: Any, given: Any, absent: Any) -> Any:
    """Choose between values of different types, by whether a pointer is None."""
    return absent if site.types[0] == types.none else given


def restorer(layout: Layout) -> Function:
    expand, parts, excess = layout.expand, layout.parts, layout.excess

    @routine
    def restore(
        packed: Pointer, steps: int, group: int, scale: Pointer, offset: Pointer, columns: int,
        left: int, out: Pointer,
    ) -> None:  # fmt: skip
        """Turn one panel of integers into the float32 weights that they stand for."""
        for first in range(0, steps, group):
            at, zero = first // group * columns + columns - left, splat(0.0 - excess, PANEL)
            unit = load(scale + at, PANEL, left)
            if offset is not None:
                zero = zero + load(offset + at, PANEL, left)
            for step in range(first, min(first + group, steps)):
                for part in range(parts):
                    factor = 1 / (1 << nibble_shift(part % 7))
                    levels = fma(expand(packed + step * PANEL, part), factor, zero)
                    store(out + (step * parts + part) * PANEL, levels * unit)

    return restore


@inline
def chunking(size: int, passes: int, restored: bool, twin: bool) -> tuple[int, int]:
    """The chunks of a panel of `size` bytes, and how far ahead of itself the walk fetches."""
    if passes == 1:
        return 1, AHEAD // 2 if twin else AHEAD
    chunks = 1 if restored else 1 + size // (AHEAD * min(max(passes * passes // 3, 3), 64) + 1)
    return chunks, size // chunks + AHEAD // 2


@functools.cache
def product_kernel(layout: Layout, inner: Layout) -> Kernel:
    """`inner` is the layout that the tiles read: the weight's own, or float32 once restored."""
    multiply, restore, kind = multiplier(inner), restorer(layout), inner.sums
    size, parts, excess, lines = PANEL * inner.depth, inner.parts, inner.excess, inner.lines
    step_bytes, growth = size * layout.stored.itemsize, layout.parts // inner.parts
    pitch, room = step_bytes // growth, 1 if inner is layout else RESTORED

    def run(
        task: int, height: int, across: int, rows: int, columns: int, steps: int, x: Pointer,
        stride: int, weights: Pointer, out: Pointer, out_stride: int, addend: Pointer,
        bias: Pointer, group: int, totals: Pointer, scale: Pointer, offset: Pointer,
        whole_bias: Pointer, row_scale: Pointer, early_group: int, early_scale: Pointer,
        early_offset: Pointer,
    ) -> None:  # fmt: skip
        sums, results, x = stack(BLOCK, kind), stack(BLOCK, "float32"), view(x, "int32")
        (block, own), length, twin = divmod(task, across), steps * growth, rows == 1
        top, groups = block * height, (length + group - 1) // group
        count, panels = min(height, rows - top), (columns + PANEL - 1) // PANEL
        half, passes = (panels + 1) // 2 if twin else panels, (count + ROWS - 1) // ROWS
        first, last = half * passes * own // across, half * passes * (own + 1) // across
        chunks, lead = chunking(steps * step_bytes, passes, early_scale is not None, twin)
        chunk, (each, extra) = (length + chunks - 1) // chunks, divmod(count, passes)
        end = Ending(
            out, out_stride, columns, groups, addend, bias, totals, scale, offset, whole_bias,
            row_scale,
        )  # fmt: skip

        for panel in range(first // passes, (last + passes - 1) // passes):
            turns = range(max(first - panel * passes, 0), min(last - panel * passes, passes))
            pace = (pitch - 1) // (max(len(turns), 1) * lines) + 1
            packed = weights + panel * steps * size
            gap = half * steps * size if twin and panel + half < panels else 0
            restored = stack(room, "float32")
            if early_scale is not None:
                rest = columns - panel * PANEL
                restore(
                    packed, steps, early_group, early_scale, early_offset, columns, rest, restored
                )
            start = either(early_scale, restored, packed)

            for edge in range(0, length, chunk):
                brink, ahead = min(edge + chunk, length), view(packed, "int8") + lead + edge * pitch
                touched = range(edge // group, (brink + group - 1) // group)
                for turn in turns:
                    row, tall = turn * each + min(turn, extra), each + (turn < extra)
                    kept = row * PANEL if chunks > 1 else 0
                    for index in touched:
                        step, stop = max(index * group, edge), min((index + 1) * group, length)
                        span = min(stop, brink) - step
                        multiply(
                            0 if twin else tall, x + ((top + row) * stride + step * parts), stride,
                            start + step * size, gap, span, sums + kept, step > index * group,
                            ahead, pace,
                        )  # fmt: skip
                        ahead = ahead + span * lines * pace
                        for cell in range(0 if stop > brink else 2 if twin else tall):
                            m, at = top + row + (0 if twin else cell), kept + cell * PANEL
                            n = (panel + cell * half if twin else panel) * PANEL
                            if twin or m == top:
                                fetch_scales(scale, index * columns + n, columns)
                                fetch_scales(offset, index * columns + n, columns)
                            settle(end, excess, sums + at, results + at, m, n, index)

    return Kernel(run, (layout.name, inner.name))


@functools.lru_cache(1024)
def divide(
    rows: int, panels: int, row_bytes: int, panel_bytes: int, threads: int
) -> tuple[int, int, int]:
    """Tasks, the rows of each, and the tasks across the weight."""
    tallest = min(TALLEST, ROWS * max(6, 200_000 // (ROWS * row_bytes)))  # rows that stay in L2
    height = ROWS * ceil_div(ceil_div(rows, ceil_div(rows, tallest)), ROWS)
    blocks, panels = ceil_div(rows, height), ceil_div(panels, 2) if rows == 1 else panels
    across = ceil_div(panels, max(ceil_div(16384, panel_bytes), panels // 128))
    if blocks == 1 and rows > ROWS and across % threads:
        across = min(threads * max(1, across // (4 * threads)), panels * height // ROWS)
    return blocks * across, height, across


def reading(layout: Layout, x: Tensor) -> Layout:
    """The quickest way to read panels of this layout, for this x."""
    paired = x.dtype == BFLOAT16.staged == torch.bfloat16 and x.shape[-1] % 2 == 0
    return PAIRED.get(layout, layout) if paired else layout


def stage(
    x: Tensor, rows: int, layout: Layout, group: int, offsets: bool
) -> tuple[Tensor, int, Tensor | None]:
    """The rows as the tile reads them, the bytes from each to the next, and each group's sum."""
    length, itemsize, totals = x.shape[-1], layout.staged.itemsize, None
    gap = x.stride(0) if x.ndim == 2 else length
    if offsets or layout.excess:
        totals = x.new_empty((rows, ceil_div(length, group)), dtype=torch.float32)
    elif x.dtype == layout.staged and not length % layout.reach:  # noqa: SIM102
        if rows == 1 or (gap * itemsize % 4096 and not gap * itemsize % 4):
            return x, gap * itemsize, None
    row_bytes = ceil_div(ceil_div(length, STRIP) * STRIP * itemsize, 128) * 128 + 64
    staged = x.new_empty((rows, row_bytes // itemsize), dtype=layout.staged)
    staging = staged, staged.shape[1], group, totals, FACTORS if layout is W4A16 else None
    launch(stage_rows, *share(rows, length), length, x, gap, *staging)
    return staged, row_bytes, totals


def product(
    x: Tensor,
    weight: Tensor,
    layout: Layout,
    dtype: torch.dtype,
    bias: Tensor | None,
    *,
    group: int = 0,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    whole_bias: Tensor | None = None,
    row_scale: Tensor | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    """`(x @ (weight + offset) + whole_bias) * scale * row_scale + bias`, all of them contiguous.

    Scale and offset are `[groups, N]`, with a row for each `group` values of K. An `addend` is a
    matrix that the result is added to in place. It, and a matrix x, may have gaps between rows.
    """
    (columns, length), panels = extent(weight), panels_of(weight, layout)
    rows, count = x.numel() // length, panels.shape[0]
    out = x.new_empty((*x.shape[:-1], columns), dtype=dtype) if addend is None else addend
    if not rows:
        return out

    layout = reading(layout, x)
    group, inner, steps = group or length, layout, ceil_div(length, layout.reach)
    early: tuple[Any, ...] = 0, None, None
    if layout is W4A16 and rows > ROWS and steps * 8 * PANEL <= RESTORED and not invariant():
        early = ceil_div(group, layout.reach), scale, offset
        inner, group, scale, offset = FLOAT32, steps * layout.reach, None, None
    staged, row_bytes, totals = stage(x, rows, inner, group, offset is not None)
    tasks = divide(rows, count, row_bytes, panels.nbytes // count, torch.get_num_threads())
    operands = rows, columns, steps, staged, row_bytes // 4, panels
    output = out, columns if addend is None else out.stride(0), addend, bias
    scaling = ceil_div(group, inner.reach), totals, scale, offset, whole_bias, row_scale
    launch(product_kernel(layout, inner), *tasks, *operands, *output, *scaling, *early)
    return out


@Kernel
def dot_rows(
    task: int, each: int, columns: int, rows: int, length: int, x: Pointer, weight: Pointer,
    stride: int, bias: Pointer, out: Pointer,
) -> None:  # fmt: skip
    """A few rows times an unpacked weight, which is not worth packing for them."""
    whole = length // STRIP * STRIP
    for column in rows_of(task, each, columns):
        theirs = weight + column * stride
        for row in range(rows):
            ours, result = x + row * length, 0.0
            if whole:
                sums = splat(0.0, STRIP)
                for k in range(0, whole, STRIP):
                    sums = fma(load(ours + k, STRIP), load(theirs + k, STRIP), sums)
                result += total(sums)
            rest = splat(0.0, 8)
            for k in range(whole, length, 8):
                rest = fma(load(ours + k, 8, length - k), load(theirs + k, 8, length - k), rest)
            if bias is not None:
                result += bias[column]
            out[row * columns + column] = result + total(rest)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x, bias = x.contiguous(), None if bias is None else bias.contiguous()
    (columns, length), layout = weight.shape, LAYOUTS[x.dtype]
    rows = x.numel() // length
    few = rows <= 4 and not isinstance(weight, PackedWeight) and weight.stride(1) == 1
    many = rows >= 512 and CPU.matrix_unit and layout is BFLOAT16 and RECORDING.graph is None
    if few and not invariant():
        out, tasks = x.new_empty((*x.shape[:-1], columns)), share(columns, length // 4)
        launch(dot_rows, *tasks, rows, length, x, weight, weight.stride(0), bias, out)
        return out
    if many and not invariant():
        plain = weight.unpack() if isinstance(weight, PackedWeight) else weight
        return torch.nn.functional.linear(x, plain, bias)  # oneDNN drives Intel's AMX
    return product(x, weight, layout, x.dtype, bias)


def add_linear(y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return product(x, weight, LAYOUTS[x.dtype], x.dtype, None, addend=y)
