# Exported from notebooks/operators/11_sampling.md; last synced as 60e220f7517c.
"""Contracts of the operators that turn logits into tokens."""

import torch
from torch import Tensor

from ascend_ref.host import sampling
from ascend_ref.ops import formulas
from ascend_ref.ops.operator import FLOATS, operator, readable, require, within


def check_logits(logits: Tensor) -> None:
    require(logits.dtype in FLOATS, "logits are half or float32")
    require(logits.ndim == 2 and logits.shape[1], "logits are [B, vocabulary]")


@operator(formulas.argmax, sampling.argmax, card=formulas.argmax)
def argmax(logits: Tensor) -> None:
    """Returns the int32 index of each row's first maximum."""
    check_logits(logits)


@operator(formulas.draw, sampling.draw, card=formulas.draw)
def draw(logits: Tensor, uniform: Tensor) -> None:
    """Returns, as int32, the token at which each row's running probability reaches `uniform`.

    A token at minus infinity is never drawn, unless the row has no other.
    """
    check_logits(logits)
    require(logits.dtype == uniform.dtype == torch.float32, "logits and uniforms are float32")
    require(uniform.shape == logits.shape[:1], "there is one uniform for each row")


@operator(formulas.npu_top_k_top_p, sampling.npu_top_k_top_p)
def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> None:
    """Returns the logits, with those outside the top k and then the top p at minus infinity."""
    check_logits(logits)
    require(p is not None or k is not None, "p or k is given")
    rows, vocabulary = logits.shape
    if p is not None:
        require(p.shape == (rows,) and p.dtype == logits.dtype, "p is [B] in the logits' dtype")
        require(not readable(p) or all(0 <= each <= 1 for each in p.tolist()), "p is 0 to 1")
    if k is not None:
        require(k.shape == (rows,) and k.dtype == torch.int32, "k is int32 [B]")
        require(within(k, 1, min(vocabulary, 1024) + 1), "k is 1 to 1024, within the vocabulary")


@operator(formulas.forbid, sampling.forbid, card=formulas.forbid)
def forbid(logits: Tensor, masks: Tensor) -> None:
    """Returns the logits, changed in place to minus infinity wherever their bit is clear."""
    check_logits(logits)
    require(logits.stride(1) == 1, "each row of logits is contiguous")
    require(masks.dtype == torch.int32 and masks.ndim == 2, "masks are an int32 matrix")
    require(len(masks) == len(logits), "there is a mask for each row")
    require(32 * masks.shape[1] >= logits.shape[1], "there is a bit for each token")


@operator(formulas.standing, sampling.standing, card=formulas.standing)
def standing(logits: Tensor, chosen: Tensor) -> None:
    """Returns each chosen token's int32 rank, and each row's float32 peak and spread `[B, 1]`."""
    check_logits(logits)
    require(chosen.dtype == torch.int64 and chosen.shape == logits.shape[:1], "ids are int64 [B]")
    require(within(chosen, 0, logits.shape[1]), "the chosen tokens are inside the vocabulary")
