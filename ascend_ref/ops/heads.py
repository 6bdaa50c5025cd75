# Exported from notebooks/models/03_latent_attention.md; last synced as 117b0a41932b.
"""The contract and the formula of the product that gives each head its own matrix."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ascend_ref.host import heads
from ascend_ref.ops.operator import FLOATS, operator, require, unimplemented

PLAIN, SWAPPED = (0, 1, 2), (1, 0, 2)
WIDEST = 65535


def formula(
    input: Tensor, weight: Tensor, *, perm_x1: Sequence[int] | None = None, **_: Any
) -> Tensor:
    product = input.permute(*perm_x1 or PLAIN).float() @ weight.float()
    return product.transpose(0, 1).contiguous().to(input.dtype)


@operator(formula, heads.npu_transpose_batchmatmul)
def npu_transpose_batchmatmul(
    input: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    perm_x1: Sequence[int] | None = None,
    perm_x2: Sequence[int] | None = None,
    perm_y: Sequence[int] | None = None,
    batch_split_factor: int | None = 1,
) -> None:
    """Returns `[M, B, N]`, from `[B, K, N]` and `[B, M, K]`, or `[M, B, K]` with `perm_x1`."""
    unimplemented(bias=bias, scale=scale, batch_split_factor=batch_split_factor not in (None, 1))
    order = tuple(perm_x1 or PLAIN)
    require(order in (PLAIN, SWAPPED), "`perm_x1` is (0, 1, 2) or (1, 0, 2)")
    require(tuple(perm_x2 or PLAIN) == PLAIN, "`perm_x2` is (0, 1, 2)")
    require(tuple(perm_y or SWAPPED) == SWAPPED, "`perm_y` is (1, 0, 2)")
    require(input.dtype in FLOATS and weight.dtype == input.dtype, "the inputs share a float dtype")
    require(input.ndim == weight.ndim == 3, "the inputs have three dimensions")
    batch, depth, size = weight.shape
    require((input.shape[order[0]], input.shape[2]) == (batch, depth), "the inputs share B and K")
    require(0 < batch <= WIDEST and 0 < depth <= WIDEST, "B and K are 1 to 65535")
    require(order == PLAIN or batch * depth <= WIDEST, "with `perm_x1`, B * K is at most 65535")
    require(depth % 16 == size % 16 == 0, "K and N are multiples of 16")
    fits = depth % 64 == size % 64 == 0 and 0 < size <= 512
    require(fits, "the host implements K and N in multiples of 64, and N up to 512")
