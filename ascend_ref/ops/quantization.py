# Exported from notebooks/operators/12_integers.md; last synced as 857198d55363.
"""Contracts of the operators that compute with 8-bit and 4-bit integers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_ref.host import quantization
from ascend_ref.ops import formulas
from ascend_ref.ops.operator import (
    FLOATS,
    HALVES,
    INDICES,
    operator,
    require,
    unimplemented,
    within,
)

# The schemas declare dtypes as integers, and the dispatcher delivers them so.
DTYPE_CODES = {1: torch.int8, 5: torch.float16, 12: torch.qint8, 15: torch.bfloat16}


def as_dtype(code: torch.dtype | int | None) -> torch.dtype | None:
    return DTYPE_CODES.get(code) if isinstance(code, int) else code


@operator(formulas.npu_quantize, quantization.npu_quantize)
def npu_quantize(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: torch.dtype | int,
    axis: int = 1,
    div_mode: bool = True,
) -> None:
    """Returns `round(input * scales + zero_points)` as int8."""
    require(not div_mode, "the host implements div_mode=False: pass the scale's reciprocal")
    require(axis == -1, "the host implements axis=-1")
    require(as_dtype(dtype) == torch.qint8, "the host implements dtype=torch.qint8")
    require(input.dtype in FLOATS and input.ndim, "the input is half or float32")
    require(input.numel(), "the input is not empty")
    require(scales.shape in ((1,), input.shape[-1:]), "scales have length 1 or H")
    require(scales.dtype == input.dtype, "scales have the input's dtype")
    if zero_points is not None:
        alike = zero_points.shape == scales.shape and zero_points.dtype == scales.dtype
        require(alike, "zero points have the shape and dtype of the scales")


@operator(formulas.npu_dynamic_quant, quantization.npu_dynamic_quant)
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: torch.dtype | int | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> None:
    """Returns int8 rows and their float32 scales: each row's largest magnitude over 127."""
    unimplemented(
        smooth_scales=smooth_scales,
        group_index=group_index,
        dst_type=dst_type is not None and as_dtype(dst_type) != torch.int8,
        quant_mode=quant_mode != "pertoken",
        dst_type_max=dst_type_max,
    )
    require(input.dtype in HALVES, "the input is half")
    require(input.ndim >= 2 and input.numel(), "the input has two dimensions or more, none empty")


@operator(formulas.npu_trans_quant_param, formulas.npu_trans_quant_param)
def npu_trans_quant_param(
    scale: Tensor, offset: Tensor | None = None, round_mode: int | None = 0
) -> None:
    """Returns float32 scales in the int64 form that the card's matrix unit reads."""
    unimplemented(offset=offset, round_mode=round_mode)
    require(scale.dtype == torch.float32 and scale.ndim == 1, "the scale is a float32 vector")
    require(scale.numel() and scale.is_contiguous(), "the scale is contiguous and not empty")


def check_product(x: Tensor, depth: int, columns: int) -> None:
    require(x.ndim == 2 and x.shape[1] == depth, "x is [M, K] and the weight [K, N]")
    require(x.numel() and columns, "no matrix is empty")
    require(max(depth, columns) <= 65535, "K and N are at most 65535")


@operator(formulas.npu_quant_matmul, quantization.npu_quant_matmul)
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | int | None = None,
    x1_dtype: int | None = None,
    x2_dtype: int | None = None,
    pertoken_scale_dtype: int | None = None,
    scale_dtype: int | None = None,
    group_sizes: Sequence[int] | None = None,
    y_scale: Tensor | None = None,
) -> None:
    """Returns `(x1 @ x2 + int32 bias) * scale * pertoken_scale + float bias`."""
    unimplemented(offset=offset, x1_dtype=x1_dtype, x2_dtype=x2_dtype, scale_dtype=scale_dtype)
    unimplemented(pertoken_scale_dtype=pertoken_scale_dtype)
    unimplemented(group_sizes=group_sizes, y_scale=y_scale)
    require(x1.dtype == x2.dtype == torch.int8 and x2.ndim == 2, "x1 and x2 are int8 matrices")
    check_product(x1, *x2.shape)
    output = as_dtype(output_dtype)
    require(output in HALVES, "the host implements half output; the default is int8")
    require(scale.shape in ((1,), x2.shape[1:]), "the scale has length 1 or N")

    biases = [torch.int32, torch.bfloat16, torch.float32]
    if output == torch.bfloat16:
        require(scale.dtype in biases[1:], "for bfloat16 output the scale is float32 or bfloat16")
    elif pertoken_scale is None:
        require(scale.dtype in (torch.float32, torch.int64), "the scale is float32 or int64")
        biases = [torch.int32]
    else:
        require(scale.dtype == torch.float32, "for float16 output by token the scale is float32")
    if pertoken_scale is not None:
        fits = pertoken_scale.shape == x1.shape[:1] and pertoken_scale.dtype == torch.float32
        require(fits, "`pertoken_scale` is float32 [M]")
    if bias is not None:
        require(bias.shape == x2.shape[1:], "the bias is [N]")
        require(bias.dtype in biases, f"with these scales the bias is one of {biases}")


@operator(formulas.npu_convert_weight_to_int4pack, formulas.npu_convert_weight_to_int4pack)
def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> None:
    """Returns int32 words `[K, N / 8]`, each holding eight neighbours, the first lowest."""
    unimplemented(inner_k_tiles=inner_k_tiles)
    require(weight.dtype == torch.int32 and weight.ndim == 2, "the weight is an int32 matrix")
    require(weight.is_contiguous(), "the weight is contiguous")
    require(weight.shape[1] % 8 == 0, "the last dimension is a multiple of 8")
    require(within(weight, -8, 8), "values are between -8 and 7")


def check_quantized(weight: Tensor) -> None:
    require(weight.ndim == 2 and weight.numel(), "the weight is a matrix that is not empty")
    require(weight.dtype in (torch.int8, torch.int32), "the weight is int8 or packed int32")


@operator(formulas.pack_quantized, quantization.pack_quantized, card=formulas.pack_quantized)
def pack_quantized(weight: Tensor) -> None:
    """Returns the weight as `npu_weight_quant_batchmatmul` reads it best: on a card, as it is."""
    check_quantized(weight)


@operator(formulas.columns, quantization.columns, card=formulas.columns)
def columns(ids: Tensor, weight: Tensor) -> None:
    """Returns columns of an int8 [K, N] weight as rows, so a tied table needs no second copy."""
    require(ids.ndim == 1 and ids.dtype in INDICES, "ids are an int32 or int64 vector")
    require(weight.ndim == 2 and weight.dtype == torch.int8, "the weight is an int8 matrix")
    require(weight.numel() and within(ids, 0, weight.shape[1]), "ids are inside the weight")


@operator(formulas.npu_weight_quant_batchmatmul, quantization.npu_weight_quant_batchmatmul)
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: int | None = None,
) -> None:
    """Returns `x @ ((weight + antiquant_offset) * antiquant_scale) + bias`."""
    unimplemented(quant_scale=quant_scale, quant_offset=quant_offset, weight_dtype=weight_dtype)
    require(x.dtype in HALVES, "x is half")
    check_quantized(weight)
    depth, columns = weight.shape[0], weight.shape[1] * (8 if weight.dtype == torch.int32 else 1)
    check_product(x, depth, columns)
    require(x.is_contiguous() or x.stride() == (1, len(x)), "x is contiguous or transposed")
    require(inner_precise in (0, 1), "`inner_precise` is 0 or 1")
    shapes: list[tuple[int, ...]] = [(1,), (columns,), (1, columns)]
    if group := antiquant_group_size:
        require(group % 32 == 0 < group < depth, "the group size is a multiple of 32, below K")
        shapes = [(-(-depth // group), columns)]
    require(antiquant_scale.shape in shapes, "the scale is [1], [N], [1, N] or [groups, N]")
    for tensor in (antiquant_scale, antiquant_offset):
        if tensor is not None:
            require(tensor.dtype == x.dtype, "scale and offset have the dtype of x")
            require(tensor.shape == antiquant_scale.shape, "scale and offset have one shape")
    if bias is not None:
        require(bias.shape in ((columns,), (1, columns)), "the bias is [N] or [1, N]")
        require(bias.is_contiguous(), "the bias is contiguous")
        wanted = torch.float32 if x.dtype == torch.bfloat16 else torch.float16
        require(bias.dtype == wanted, "the bias is float32 for bfloat16 and float16 for float16")
