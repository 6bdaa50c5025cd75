# Exported from notebooks/operators/05_products.md; last synced as 2d061d7c4b1f.
"""Matrix products: stage the rows, walk the panels tile by tile, scale and store the sums."""

import functools

import torch
from torch import Tensor

from ascend_ref.host.compiler import Kernel
from ascend_ref.host.cpu import CPU
from ascend_ref.host.launch import RECORDING, ceil_div, launch, rows_of, share
from ascend_ref.host.packing import LAYOUTS, PackedWeight, extent, panels_of
from ascend_ref.host.simd import STRIP, Pointer, load, stack, store, view
from ascend_ref.host.tiles import BFLOAT16, PANEL, ROWS, W8A8, Layout, multiplier
from ascend_ref.host.vectors import floats, fma, splat, total

TILE = ROWS * PANEL
AHEAD = 1536  # bytes between the weights being read and those being fetched


@Kernel
def stage_rows(
    task: int, each: int, rows: int, length: int, x: Pointer, out: Pointer, stride: int,
    group: int, totals: Pointer,
) -> None:  # fmt: skip
    """Convert x once, padded with zeros, and add up each group of it for the offsets' sake."""
    groups = (length + group - 1) // group
    for row in rows_of(task, each, rows):
        for index in range(groups):
            sums = splat(0.0, STRIP)
            for k in range(index * group, min((index + 1) * group, length), STRIP):
                values = load(x + (row * length + k), STRIP, length - k)
                store(out + (row * stride + k), values)
                sums = sums + floats(values)
            if totals is not None:
                totals[row * groups + index] = total(sums)


@functools.cache
def product_kernel(layout: Layout) -> Kernel:
    multiply, kind, size = multiplier(layout), layout.sums, PANEL * layout.depth
    parts, step_bytes = layout.parts, size * layout.stored.itemsize
    unsigned = CPU.int8_bias if layout is W8A8 else 0

    def run(
        task: int, height: int, width: int, across: int, rows: int, columns: int, steps: int,
        x: Pointer, stride: int, weights: Pointer, out: Pointer, bias: Pointer, group: int,
        totals: Pointer, scale: Pointer, offset: Pointer, whole_bias: Pointer, row_scale: Pointer,
    ) -> None:  # fmt: skip
        sums, results, x = stack(TILE, kind), stack(TILE, "float32"), view(x, "int32")
        top, left = task // across * height, task % across * width
        count, groups = min(height, rows - top), (steps + group - 1) // group
        passes, panels = (count + ROWS - 1) // ROWS, (columns + PANEL - 1) // PANEL
        twin = rows == 1  # one row takes a panel from each half of the weight at once
        half = (panels + 1) // 2 if twin else panels
        for panel in range(left, min(left + width, half)):
            start = weights + panel * steps * size
            gap = half * steps * size if twin and panel + half < panels else 0
            pace = (min(64, step_bytes) + passes - 1) // passes
            for turn in range(passes):
                row, stop = top + count * turn // passes, top + count * (turn + 1) // passes
                ahead = steps * step_bytes * (passes + turn) // passes if passes > 1 else AHEAD
                for index in range(groups):
                    step = index * group
                    multiply(
                        0 if twin else stop - row, x + (row * stride + step * parts), stride, 1,
                        start + step * size, gap, min(group, steps - step), sums, False,
                        view(start, "int8") + (ahead + step * step_bytes // passes), pace,
                    )  # fmt: skip
                    for cell in range(2 if twin else stop - row):
                        m = row if twin else row + cell
                        n = (panel + cell * half if twin else panel) * PANEL
                        rest, at = columns - n, index * columns + n
                        whole = load(sums + cell * PANEL, PANEL)
                        if whole_bias is not None:
                            whole = whole + load(whole_bias + n, PANEL, rest)
                        if totals is not None:  # noqa: SIM102
                            if offset is None:
                                whole = whole - unsigned * int(totals[m])
                        y = floats(whole)
                        if offset is not None:
                            y = fma(load(offset + at, PANEL, rest), totals[m * groups + index], y)
                        if scale is not None:
                            y = y * load(scale + at, PANEL, rest)
                        if index:
                            y = y + load(results + cell * PANEL, PANEL)
                        if index + 1 < groups:
                            store(results + cell * PANEL, y)
                            continue
                        if row_scale is not None:
                            y = y * row_scale[m]
                        if bias is not None:
                            y = y + load(bias + n, PANEL, rest)
                        store(out + (m * columns + n), y, rest)

    return Kernel(run, layout.name)


@functools.lru_cache(1024)
def divide(rows: int, panels: int, row_bytes: int, panel_bytes: int) -> tuple[int, int, int, int]:
    """Tasks, the rows and panels of each, and the tasks across the weight."""
    tallest = ROWS * max(6, min(24, 200_000 // (ROWS * row_bytes)))  # rows that stay in L2
    height = ROWS * ceil_div(ceil_div(rows, ceil_div(rows, tallest)), ROWS)
    panels = ceil_div(panels, 2) if rows == 1 else panels
    width = max(ceil_div(16384, panel_bytes), panels // 128)
    across = ceil_div(panels, width)
    return ceil_div(rows, height) * across, height, width, across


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
) -> Tensor:
    """`(x @ (weight + offset) + whole_bias) * scale * row_scale + bias`, all of them contiguous.

    Scale and offset are `[groups, N]`, with a row for each `group` values of K.
    """
    (columns, length), panels = extent(weight), panels_of(weight, layout)
    rows, (count, steps, _, depth) = x.numel() // length, panels.shape
    out = x.new_empty((*x.shape[:-1], columns), dtype=dtype)
    if not rows:
        return out
    group, itemsize = group or length, layout.staged.itemsize
    row_bytes = ceil_div(ceil_div(length, STRIP) * STRIP * itemsize, 128) * 128 + 64
    staged, totals = x.new_empty((rows, row_bytes // itemsize), dtype=layout.staged), None
    if offset is not None or (layout is W8A8 and CPU.int8_bias):
        totals = x.new_empty((rows, ceil_div(length, group)), dtype=torch.float32)
    launch(stage_rows, *share(rows, length), length, x, staged, staged.shape[1], group, totals)
    tasks = divide(rows, count, row_bytes, steps * PANEL * depth * weight.itemsize)
    launch(
        product_kernel(layout), *tasks, rows, columns, steps, staged, row_bytes // 4, panels, out, bias,
        ceil_div(group, layout.reach), totals, scale, offset, whole_bias, row_scale,
    )  # fmt: skip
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
    if rows <= 4 and not isinstance(weight, PackedWeight) and weight.stride(1) == 1:
        out, tasks = x.new_empty((*x.shape[:-1], columns)), share(columns, length // 4)
        launch(dot_rows, *tasks, rows, length, x, weight, weight.stride(0), bias, out)
        return out
    if CPU.matrix_unit and layout is BFLOAT16 and rows >= 256 and RECORDING.graph is None:
        return torch.nn.functional.linear(x, weight, bias)  # oneDNN drives Intel's AMX
    return product(x, weight, layout, x.dtype, bias)
