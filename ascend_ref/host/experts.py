# Exported from notebooks/operators/15_expert_kernels.md; last synced as 74aeb0af633c.
"""The grouped product: the dense product's own machine code, called once for each busy expert."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ascend_ref.host.compiler import Kernel
from ascend_ref.host.launch import call, ceil_div, launch
from ascend_ref.host.packing import LAYOUTS, PackedWeight, panels_of
from ascend_ref.host.pages import WEIGHTS
from ascend_ref.host.products import divide, product_kernel, reading, stage
from ascend_ref.host.quantization import WEIGHT_ONLY
from ascend_ref.host.simd import Pointer, address, inline, stack
from ascend_ref.host.tiles import W4A16, W8A8, Layout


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
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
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
    scales = expert * groups * columns
    arguments = (
        height, across, own, columns, steps, address(x) + start * stride * 4, stride,
        at(weights, expert * size), at(out, start * columns), columns, 0, 0, group,
        at(sums, start * groups), at(scale, scales), at(offset, scales), 0, at(row_scale, start),
        0, 0, 0,
    )  # fmt: skip
    row = stack(21, "int64")
    for position in range(21):
        row[position] = arguments[position]
    for block in range((own + height - 1) // height):
        call(product, row, block * across + task % across)


def grouped_product(
    x: Tensor, panels: Tensor, layout: Layout, totals: Tensor, out: Tensor, scale: Tensor | None,
    offset: Tensor | None, row_scale: Tensor | None,
) -> None:  # fmt: skip
    (rows, length), (count, across), columns = x.shape, panels.shape[:2], out.shape[1]
    groups = 1 if scale is None else scale.numel() // (count * columns)
    staged, row_bytes, sums = stage(x, rows, layout, length // groups, offset is not None)
    dense = *[0] * 5, staged, 0, panels, out, 0, None, None, 0, sums, scale, offset, None, row_scale
    kinds = (a.dtype if isinstance(a, Tensor) else type(a) for a in (*dense, 0, None, None))
    product = product_kernel(layout, layout)[tuple(kinds)].address
    size, height = panels.numel() // count, divide(rows, across, row_bytes, 1, 1)[1]
    across = min(ceil_div(across, 2), ceil_div(size * panels.itemsize, 1 << 16), 16)
    steps, group = ceil_div(length, layout.reach), ceil_div(length // groups, layout.reach)
    launch(
        multiply_groups, min(count, rows) * across, product, totals, count, size, groups, height,
        across, rows, columns, steps, staged, row_bytes // 4, panels, out, group, sums, scale,
        offset, row_scale,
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
    grouped_product(rows, panels, reading(layout, rows), group_list.contiguous(), out, *scaling)
    return [out]
