# Exported from notebooks/operators/13_replay.md; last synced as 7b0e30a7616f.
"""Copies, sums and products of strided tensors as launches, so that a graph need not leave C."""

import torch
from torch import Tensor

from ascend_ref.host.compiler import Kernel
from ascend_ref.host.launch import launch, rows_of, share
from ascend_ref.host.simd import STRIP, Pointer, Vector, inline, load, move, store
from ascend_ref.host.vectors import fma, splat

FLOATS = {torch.float32, torch.float16, torch.bfloat16}
INTEGERS = {torch.int8, torch.int16, torch.int32, torch.int64}


def geometry(out: Tensor, *inputs: Tensor) -> tuple[list[int], list[list[int]]] | None:
    """Three sizes, and three strides for each tensor, if merging dimensions gets that far."""
    strides = [tensor.expand(out.shape).stride() for tensor in (out, *inputs)]
    sizes: list[int] = []
    steps: list[tuple[int, ...]] = []
    for size, step in zip(out.shape, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        if steps and steps[-1] == tuple(size * stride for stride in step):
            size *= sizes.pop()
            steps.pop()
        sizes.append(size)
        steps.append(step)
    if (missing := 3 - len(sizes)) < 0:
        return None
    steps = [(1,) * len(strides)] * missing + steps
    return [1] * missing + sizes, [list(own) for own in zip(*steps, strict=True)]


@Kernel
def copy_rows(
    task: int, each: int, rows: int, middle: int, width: int, same: int,
    out: Pointer, out_0: int, out_1: int, out_2: int, x: Pointer, x_0: int, x_1: int, x_2: int,
) -> None:  # fmt: skip
    for row in rows_of(task, each, rows):
        i, j = divmod(row, middle)
        target, source = out + (i * out_0 + j * out_1), x + (i * x_0 + j * x_1)
        if same and out_2 == x_2 == 1:
            move(target, source, width)
        else:
            for k in range(width):
                target[k * out_2] = source[k * x_2]


def copy(out: Tensor, x: Tensor) -> bool:
    """Launch `out.copy_(x)`, or return False if no kernel fits."""
    dtypes = {out.dtype, x.dtype}
    if dtypes <= FLOATS and len(dtypes) == 2 and combine(out, x, None, 1.0, multiply=True):
        return True
    if not (dtypes <= FLOATS or dtypes <= INTEGERS) or not (found := geometry(out, x)):
        return False
    (outer, middle, width), (ours, theirs) = found
    tasks = share(outer * middle, width)
    launch(copy_rows, *tasks, middle, width, len(dtypes) == 1, out, *ours, x, *theirs)
    return True


@inline
def operand(row: Pointer, stride: int, start: int, width: int) -> Vector:
    return load(row + start, STRIP, width - start) if stride else splat(row[0], STRIP)


@Kernel
def combine_rows(
    task: int, each: int, rows: int, middle: int, width: int, multiply: int, number: float,
    out: Pointer, out_0: int, out_1: int, _: int, x: Pointer, x_0: int, x_1: int, x_2: int,
    y: Pointer, y_0: int, y_1: int, y_2: int,
) -> None:  # fmt: skip
    for row in rows_of(task, each, rows):
        i, j = divmod(row, middle)
        for k in range(0, width, STRIP):
            left, right = operand(x + (i * x_0 + j * x_1), x_2, k, width), splat(1.0, STRIP)
            if y is not None:
                right = operand(y + (i * y_0 + j * y_1), y_2, k, width)
            result = left * (right * number) if multiply else fma(right, number, left)
            store(out + (i * out_0 + j * out_1 + k), result, width - k)


def combine(out: Tensor, x: Tensor, y: Tensor | None, number: float, *, multiply: bool) -> bool:
    """Launch `out = x + number * y`, or their product; without `y`, it counts as one."""
    tensors = (out, x, x if y is None else y)
    if not {tensor.dtype for tensor in tensors} <= FLOATS or not (found := geometry(*tensors)):
        return False
    (outer, middle, width), (ours, left, right) = found
    if ours[2] != 1 or max(left[2], right[2]) > 1:
        return False
    sizes = *share(outer * middle, width), middle, width
    launch(combine_rows, *sizes, multiply, float(number), out, *ours, x, *left, y, *right)
    return True
