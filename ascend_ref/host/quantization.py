# Exported from notebooks/operators/12_integers.md; last synced as 33fa95e915c8.
"""Rounding activations to int8, and products with 8-bit and 4-bit weights."""

from typing import Any

import torch
from torch import Tensor

from ascend_ref.host.compiler import Kernel
from ascend_ref.host.launch import launch, rows_of, share
from ascend_ref.host.packing import PackedWeight, extent, gather_columns, pack, panels_of
from ascend_ref.host.products import product
from ascend_ref.host.simd import STRIP, Pointer, Vector, inline, load, store
from ascend_ref.host.tiles import W4A16, W8A8, W8A16
from ascend_ref.host.vectors import ROUNDER, bits, largest, maximum, minimum, splat

WEIGHT_ONLY = {torch.int8: W8A16, torch.int32: W4A16}


@inline
def to_int8(x: Vector) -> Vector:
    """Integers whose lowest byte is x, rounded to even and held between -128 and 127."""
    return bits(minimum(maximum(x, -128.0), 127.0) + ROUNDER)


@inline
def channels(vector: Pointer, count: int, start: int) -> Vector:
    return load(vector + start, STRIP, count - start) if count > 1 else splat(vector[0], STRIP)


@Kernel
def quantize_rows(
    task: int, each: int, rows: int, width: int, x: Pointer, scales: Pointer, zeros: Pointer,
    count: int, out: Pointer,
) -> None:  # fmt: skip
    for row in rows_of(task, each, rows):
        for i in range(0, width, STRIP):
            values = load(x + (row * width + i), STRIP, width - i) * channels(scales, count, i)
            if zeros is not None:
                values = values + channels(zeros, count, i)
            store(out + (row * width + i), to_int8(values), width - i)


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def npu_quantize(
    input: Tensor, scales: Tensor, zero_points: Tensor | None, *_: Any, **__: Any
) -> Tensor:
    out, width = input.new_empty(input.shape, dtype=torch.int8), input.shape[-1]
    tensors = map(dense, (input, scales, zero_points))
    launch(quantize_rows, *share(out.numel() // width, width), width, *tensors, len(scales), out)
    return out


@Kernel
def quantize_each_row(
    task: int, each: int, rows: int, width: int, x: Pointer, out: Pointer, scales: Pointer
) -> None:
    for row in rows_of(task, each, rows):
        peaks = splat(0.0, STRIP)
        for i in range(0, width, STRIP):
            values = load(x + (row * width + i), STRIP, width - i)
            peaks = maximum(maximum(values, 0.0 - values), peaks)
        scales[row] = largest(peaks) / 127
        step = scales[row] if scales[row] > 0 else 1.0
        for i in range(0, width, STRIP):
            values = load(x + (row * width + i), STRIP, width - i)
            store(out + (row * width + i), to_int8(values / step), width - i)


def npu_dynamic_quant(input: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    out, width = input.new_empty(input.shape, dtype=torch.int8), input.shape[-1]
    scales = input.new_empty(input.shape[:-1], dtype=torch.float32)
    launch(quantize_each_row, *share(scales.numel(), width), width, dense(input), out, scales)
    return out, scales


def by_column(tensor: Tensor | None, columns: int) -> Tensor | None:
    """Repeat a single scale or offset for every column."""
    return dense(tensor.expand(columns) if tensor is not None and tensor.shape == (1,) else tensor)


def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    output_dtype: torch.dtype | int,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if scale.dtype == torch.int64:
        scale = scale.contiguous().view(torch.float32)[::2]
    whole = bias is not None and bias.dtype == torch.int32
    return product(
        x1.contiguous(),
        x2,
        W8A8,
        torch.float16 if output_dtype in (torch.float16, 5) else torch.bfloat16,
        None if whole else dense(bias),
        scale=by_column(scale, x2.shape[1]),
        whole_bias=dense(bias) if whole else None,
        row_scale=dense(pertoken_scale),
    )


def pack_quantized(weight: Tensor) -> Tensor:
    return pack(weight, WEIGHT_ONLY[weight.dtype])


def columns(ids: Tensor, weight: Tensor) -> Tensor:
    layout = weight.packing if isinstance(weight, PackedWeight) else W8A16
    (limit, length), panels = extent(weight), panels_of(weight, layout)
    out = ids.new_empty((len(ids), length), dtype=torch.int8)
    common = *share(len(ids), length), ids.contiguous(), limit, length
    launch(gather_columns, *common, panels, panels.shape[1], layout.depth, out)
    return out


def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: None = None,
    quant_offset: None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: None = None,
) -> Tensor:
    columns, _ = extent(weight)
    return product(
        x.contiguous(),
        weight,
        WEIGHT_ONLY[weight.dtype],
        x.dtype,
        dense(bias),
        group=antiquant_group_size,
        scale=by_column(antiquant_scale, columns),
        offset=by_column(antiquant_offset, columns),
    )
