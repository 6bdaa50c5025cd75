# Exported from notebooks/models/03_latent_attention.md; last synced as 91b94156e48f.
"""A matrix product for each head, on attention's tiles."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ascend_ref.host.compiler import Kernel
from ascend_ref.host.instalments import height, tiles
from ascend_ref.host.launch import ceil_div, launch
from ascend_ref.host.paging import SQUARE, Cache, stager
from ascend_ref.host.simd import Pointer, load, stack, store
from ascend_ref.host.tiles import FLOAT32, PANEL
from ascend_ref.host.vectors import splat

TALLEST = 96  # rows of a task
ROW_ROOM = TALLEST * PANEL


@functools.cache
def head_kernel(size: int) -> Kernel:
    stage, add = stager(FLOAT32, size, PANEL, SQUARE), tiles(FLOAT32, PANEL, size)
    slabs, weight_room, sum_room = size // PANEL, PANEL * size, TALLEST * size

    def run(
        task: int, tokens: int, heads: int, depth: int, x: Pointer, token_stride: int,
        head_stride: int, weight: Pointer, out: Pointer,
    ) -> None:  # fmt: skip
        head, token = task % heads, task // heads * TALLEST
        count, x = min(TALLEST, tokens - token), x + (token * token_stride + head * head_stride)
        panels, sums = stack(weight_room, "float32"), stack(sum_room, "float32")
        inputs, ones = stack(ROW_ROOM, "float32"), stack(8, "float32")
        store(ones, splat(1.0, 8))
        for cell in range(count * slabs):
            store(sums + cell * PANEL, splat(0.0, PANEL))
        for k in range(0, depth, PANEL):
            first = head * depth + k
            stage(Cache(weight, size, None, None), first, PANEL, (first + 4) * size, panels)
            for row in range(count):
                store(inputs + row * PANEL, load(x + (row * token_stride + k), PANEL))
            for slab in range(slabs):
                top, panel = 0, panels + slab * SQUARE
                while top < count:
                    rows, own = height(count - top), sums + (slab * count + top) * PANEL
                    add(rows, inputs + top * PANEL, panel, PANEL, own, ones, weight, 0)
                    top += rows
        for row in range(count):
            target = out + ((token + row) * heads + head) * size
            for slab in range(slabs):
                store(target + slab * PANEL, load(sums + (slab * count + row) * PANEL, PANEL))

    return Kernel(run, size)


def npu_transpose_batchmatmul(
    input: Tensor, weight: Tensor, *, perm_x1: Sequence[int] | None = None, **_: Any
) -> Tensor:
    x = input if perm_x1 and perm_x1[0] else input.transpose(0, 1)
    x = x if x.stride(2) == 1 else x.contiguous()
    (tokens, heads, depth), size = x.shape, weight.shape[2]
    out, tasks = x.new_empty(tokens, heads, size), heads * ceil_div(tokens, TALLEST)
    launch(
        head_kernel(size), tasks, tokens, heads, depth, x, *x.stride()[:2], weight.contiguous(), out
    )
    return out
