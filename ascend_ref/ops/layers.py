# Exported from notebooks/operators/01_contracts.md; last synced as 37cbfaecc2ce.
"""Contracts of the operators that a transformer layer calls around attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_ref.host import packing, products, rows
from ascend_ref.ops import formulas
from ascend_ref.ops.operator import FLOATS, INDICES, operator, require, unimplemented, within

ND, NZ = 2, 29  # the card's ordinary and tiled memory formats


def check_norm(x: Tensor, gamma: Tensor) -> None:
    require(
        x.dtype in FLOATS and x.ndim <= 8, "the input is half or float32, in up to 8 dimensions"
    )
    require(gamma.ndim and gamma.numel(), "gamma is not empty")
    require(x.shape[-gamma.ndim :] == gamma.shape, "gamma matches the input's last dimensions")


@operator(formulas.npu_rms_norm, rows.npu_rms_norm)
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> None:
    """Returns the normed input and the float32 reciprocal of each row's RMS."""
    check_norm(input, gamma)
    require(input.ndim >= 2, "the input has two dimensions or more")
    require(gamma.dtype in (input.dtype, torch.float32), "gamma has the input's dtype or float32")


@operator(formulas.npu_add_rms_norm, rows.npu_add_rms_norm)
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> None:
    """Returns the normed sum, the reciprocal RMS, and the sum."""
    check_norm(x1, gamma)
    require(x1.shape == x2.shape and x1.numel(), "the inputs have one shape, and are not empty")
    require(x1.dtype == x2.dtype == gamma.dtype, "the inputs and gamma share a dtype")


@operator(formulas.npu_swiglu, rows.npu_swiglu)
def npu_swiglu(input: Tensor, dim: int = -1) -> None:
    """Returns SiLU of the first half times the second half."""
    require(input.dtype in FLOATS and input.numel(), "the input is half or float32, not empty")
    require(input.is_contiguous() and input.ndim <= 8, "it is contiguous, in up to 8 dimensions")
    require(-input.ndim <= dim < input.ndim, "`dim` is a dimension of the input")
    require(input.shape[dim] % 2 == 0, "the halved dimension is even")


@operator(formulas.npu_mrope, rows.npu_mrope)
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: Sequence[int] | None = None,
    rotary_mode: str | None = "half",
    cache_mode: str | None = "default",
) -> None:
    """Returns query and key `[T, heads * D]`, each head rotated by its token's position."""
    unimplemented(
        mrope_section=any(mrope_section or ()), cache_mode=cache_mode not in (None, "default")
    )
    require(rotary_mode in (None, "half", "interleave"), "the mode is half or interleave")
    require(positions.ndim == 1 and positions.dtype in INDICES, "positions are int32 or int64 [T]")
    require(query.dtype in FLOATS, "the query is half or float32")
    require(query.dtype == key.dtype == cos_sin_cache.dtype, "query, key and cache share a dtype")
    require(query.ndim == key.ndim == cos_sin_cache.ndim == 2, "query, key and cache are matrices")
    limit, rotary_size = cos_sin_cache.shape
    unit = 64 // query.itemsize
    require(
        0 < rotary_size <= head_size and head_size % unit == rotary_size % unit == 0,
        "head and rotary sizes are multiples of 32 (16 in float32), the rotary size no larger",
    )
    for tokens, width in (query.shape, key.shape):
        require(tokens == positions.shape[0], "query and key have a row for each position")
        require(width % head_size == 0, "query and key hold whole heads")
    require(limit and within(positions, 0, limit), "positions are inside the cache")


@operator(formulas.npu_format_cast, packing.npu_format_cast)
def npu_format_cast(
    input: Tensor,
    acl_format: int,
    *,
    customize_dtype: int | None = None,
    input_dtype: int | None = None,
) -> None:
    """Returns the same weight, laid out for products (`NZ`) or as usual (`ND`).

    A float weight is `[N, K]`, for `linear`; an int8 weight is `[K, N]`, for `npu_quant_matmul`.
    """
    unimplemented(customize_dtype=customize_dtype, input_dtype=input_dtype)
    require(acl_format in (ND, NZ), "the host implements formats 2 (ND) and 29 (NZ)")
    if acl_format == NZ:
        require(input.ndim == 2 and input.numel(), "the host packs matrices that are not empty")
        require(input.dtype in (*FLOATS, torch.int8), "the weight is half, float32 or int8")


@operator(formulas.linear, products.linear, card=formulas.linear)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    """Returns `x @ weight.T + bias`. The weight is `[N, K]`, packed or not."""
    require(x.dtype in FLOATS and x.dtype == weight.dtype, "x and weight share a float dtype")
    require(weight.ndim == 2 and weight.numel(), "the weight is a matrix that is not empty")
    require(x.ndim and x.shape[-1] == weight.shape[1], "x is [..., K] and the weight [N, K]")
    if bias is not None:
        require(bias.shape == weight.shape[:1], "the bias is [N]")
        require(bias.dtype == x.dtype, "the bias has the dtype of x")


@operator(formulas.add_linear, products.add_linear, card=formulas.add_linear)
def add_linear(y: Tensor, x: Tensor, weight: Tensor) -> None:
    """Adds `x @ weight.T` to y and returns it. Both x and y may be some columns of a matrix."""
    linear.contract(x, weight)
    require(x.ndim == 2 and y.shape == (len(x), len(weight)), "x is [M, K] and y [M, N]")
    require(y.dtype == x.dtype, "y has the dtype of x")
    require(x.stride(1) == y.stride(1) == 1, "each row of x and y is contiguous")
    require(len(y) < 2 or y.stride(0) >= y.shape[1], "the rows of y do not overlap")


@operator(formulas.embedding, packing.embedding, card=formulas.embedding)
def embedding(ids: Tensor, table: Tensor) -> None:
    """Returns the table's rows. It may be packed, so a tied output head needs no second copy."""
    require(ids.dtype in INDICES, "ids are int32 or int64")
    require(table.ndim == 2 and table.dtype in FLOATS, "the table is a half or float32 matrix")
    require(table.numel() and within(ids, 0, table.shape[0]), "ids are inside the table")
