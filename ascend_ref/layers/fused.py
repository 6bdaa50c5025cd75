# Exported from notebooks/engine/04_layers.md; last synced as fde9389dabbb.
"""Norms, rotary embedding and SwiGLU as one operator each. Importing this registers them."""

import torch
from torch import Tensor
from vllm import ir
from vllm.model_executor.layers.activation import SiluAndMul

from ascend_ref import ops


def plain_norm(x: Tensor, weight: Tensor | None, variance_size: int | None) -> bool:
    fits = weight is not None and weight.dtype in (x.dtype, torch.float32)
    return fits and x.ndim > 1 and variance_size is None


@ir.ops.rms_norm.register_impl(
    "ascend",
    supports_args=lambda x, weight, epsilon, variance_size=None: plain_norm(
        x, weight, variance_size
    ),
)
def rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    assert weight is not None
    return ops.npu_rms_norm(x, weight, epsilon)[0]


@ir.ops.fused_add_rms_norm.register_impl(
    "ascend",
    supports_args=lambda x, x_residual, weight, epsilon, variance_size=None: plain_norm(
        x, weight, variance_size
    ),
)
def add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    assert weight is not None
    if weight.dtype != x.dtype:  # Gemma's are float32, which only the plain norm takes
        return ops.npu_rms_norm(total := x + x_residual, weight, epsilon)[0], total
    normed, _, total = ops.npu_add_rms_norm(x, x_residual, weight, epsilon)
    return normed, total


def fits_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> bool:
    return positions.dim() == 1 and query.dim() == 2 and cos_sin_cache.shape[-1] % 32 == 0


@ir.ops.rotary_embedding.register_impl("ascend", supports_args=fits_mrope)
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    mode = "half" if is_neox else "interleave"
    return ops.npu_mrope(
        positions, query, key, cos_sin_cache, head_size, mrope_section=[0, 0, 0], rotary_mode=mode
    )


@SiluAndMul.register_oot
class SwiGlu(SiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        return ops.npu_swiglu(x.contiguous())
