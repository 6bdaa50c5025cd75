# Exported from notebooks/operators/15_expert_kernels.md; last synced as b3b86c9b8a9b.
"""The grouped product: the dense product's own machine code, called once for each busy expert."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_ref.host.compiler import Kernel
from ascend_ref.host.launch import call, ceil_div, launch, share
from ascend_ref.host.packing import LAYOUTS, PackedWeight, panels_of
from ascend_ref.host.pages import WEIGHTS
from ascend_ref.host.products import RESTORED, divide, product_kernel, stage_rows
from ascend_ref.host.quantization import WEIGHT_ONLY
from ascend_ref.host.simd import STRIP, Pointer, address, inline, stack
from ascend_ref.host.tiles import FACTORS, FLOAT32, PANEL, ROWS, W4A16, W8A8, Layout


def layout_of(weight: Tensor, int8_inputs: bool) -> Layout:
    return W8A8 if int8_inputs else WEIGHT_ONLY.get(weight.dtype) or LAYOUTS[weight.dtype]


def stacked_panels(weight: Tensor, layout: Layout) -> Tensor:
    """`[E, panels, steps, PANEL, depth]`. A dense float weight is `[N, K]`, so these are turned."""
    if isinstance(weight, PackedExperts):
        if weight.packing is layout:
            return weight.panels
        weight = weight.unpack()
    matrices = weight.mT if weight.is_floating_point() else weight
    return torch.stack([panels_of(matrix, layout) for matrix in matrices])


class PackedExperts(PackedWeight):
    def unpack(self) -> Tensor:
        turned = self.is_floating_point()
        shape = self.shape[:0:-1] if turned else self.shape[1:]
        each = [PackedWeight(panels, self.packing, shape).unpack() for panels in self.panels]
        return torch.stack([matrix.T if turned else matrix for matrix in each])

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        target = args[0]
        if func is not torch.ops.aten.copy_.default or not isinstance(target, cls):
            return super().__torch_dispatch__(func, _, args, kwargs)
        with torch.inference_mode():
            target.panels.copy_(stacked_panels(args[1].to(target.dtype), target.packing))
        return target


def pack_experts(weight: Tensor, int8_inputs: bool = False) -> Tensor:
    layout = layout_of(weight, int8_inputs)
    return PackedExperts(WEIGHTS.keep(stacked_panels(weight, layout)), layout, weight.shape)


@inline
def busy_expert(totals: Pointer, count: int, rows: int, skip: int) -> tuple[int, int, int]:
    """The expert that follows `skip` others with work: its number, first row and row count."""
    start = 0
    for expert in range(count):
        stop = min(totals[expert], rows)
        if stop > start:
            if not skip:
                return expert, start, stop - start
            start, skip = stop, skip - 1
    return 0, 0, 0


@inline
def at(pointer: Pointer, offset: int) -> int:
    return 0 if pointer is None else address(pointer + offset)


@Kernel
def multiply_groups(
    task: int, product: int, totals: Pointer, count: int, size: int, groups: int, height: int,
    across: int, rows: int, columns: int, steps: int, x: Pointer, stride: int, weights: Pointer,
    out: Pointer, group: int, sums: Pointer, scale: Pointer, offset: Pointer, row_scale: Pointer,
) -> None:  # fmt: skip
    expert, start, own = busy_expert(totals, count, rows, task // across)
    panels = (columns + PANEL - 1) // PANEL
    width = ((panels + 1) // 2 if own == 1 else panels) + across - 1
    scale_at, offset_at = (
        at(scale, expert * groups * columns),
        at(offset, expert * groups * columns),
    )
    arguments = (
        height, width // across, across, own, columns, steps, address(x) + start * stride * 4,
        stride, at(weights, expert * size), at(out, start * columns), 0, group,
        at(sums, start * groups), scale_at, offset_at, 0, at(row_scale, start),
        (steps + groups - 1) // groups, scale_at, offset_at,
    )  # fmt: skip
    row = stack(20, "int64")
    for position in range(20):
        row[position] = arguments[position]
    for block in range((own + height - 1) // height):
        call(product, row, block * across + task % across)


def grouped_product(
    x: Tensor, panels: Tensor, layout: Layout, totals: Tensor, out: Tensor, scale: Tensor | None,
    offset: Tensor | None, row_scale: Tensor | None,
) -> None:  # fmt: skip
    (rows, length), (count, across, steps), columns = x.shape, panels.shape[:3], out.shape[1]
    groups = 1 if scale is None else scale.numel() // (count * columns)
    early = layout is W4A16 and rows > ROWS * count and steps * layout.reach * PANEL <= RESTORED
    inner, group = (FLOAT32, steps * layout.reach) if early else (layout, length // groups)
    itemsize, sums = inner.staged.itemsize, None
    row_bytes = ceil_div(ceil_div(length, STRIP) * STRIP * itemsize, 128) * 128 + 64
    staged = x.new_empty((rows, row_bytes // itemsize), dtype=inner.staged)
    if not early and (offset is not None or layout.excess):
        sums = x.new_empty((rows, groups), dtype=torch.float32)
    staging = staged, staged.shape[1], group, sums, FACTORS if inner is W4A16 else None
    launch(stage_rows, *share(rows, length), length, x, *staging)

    first, last = ((scale, offset), (None, None))[:: 1 if early else -1]
    dense = *[0] * 6, staged, 0, panels, out, None, 0, sums, *last, None, row_scale, 0, *first
    kinds = tuple(item.dtype if isinstance(item, Tensor) else type(item) for item in dense)
    size, height = panels.numel() // count, divide(rows, across, row_bytes, 1)[1]
    across = min(ceil_div(across, 2), ceil_div(size * panels.itemsize, 1 << 16), 16)
    launch(
        multiply_groups, min(count, rows) * across, product_kernel(layout, inner)[kinds].address,
        totals, count, size, groups, height, across, rows, columns, steps, staged, row_bytes // 4,
        panels, out, ceil_div(group, inner.reach), sums, scale, offset, row_scale,
    )  # fmt: skip


def npu_grouped_matmul(
    x: Sequence[Tensor], weight: Sequence[Tensor], *, group_list: Tensor, **options: Any
) -> list[Tensor]:
    def given(name: str) -> Any:
        return options[name][0].contiguous() if options.get(name) else None

    rows, dtype = x[0].contiguous(), x[0].dtype
    if (layout := layout_of(weight[0], dtype == torch.int8)) is W8A8:
        dtype = torch.float16 if options["output_dtype"] in (torch.float16, 5) else torch.bfloat16
    out = rows.new_empty((len(rows), weight[0].shape[2] * 8 ** (layout is W4A16)), dtype=dtype)
    scale = given("scale" if layout is W8A8 else "antiquant_scale")
    scaling = scale, given("antiquant_offset"), given("per_token_scale")
    panels = stacked_panels(weight[0], layout)
    grouped_product(rows, panels, layout, group_list.contiguous(), out, *scaling)
    return [out]
