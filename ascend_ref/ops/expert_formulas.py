# Exported from notebooks/operators/14_experts.md; last synced as 985cff35b009.
"""What the operators for experts compute, in plain torch."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ascend_ref.ops import formulas


def best(scores: Tensor, count: int) -> Tensor:
    """Unlike `topk`, this promises that the first of equals wins."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


def normalize(weights: Tensor) -> Tensor:
    return weights / weights.sum(1, keepdim=True)


def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    norm_type: int = 0,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
    **_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    scores = x.float().sigmoid() if norm_type else x.float().softmax(1)
    groups = torch.unflatten(scores if bias is None else scores + bias, 1, (group_count, -1))
    merit = groups.topk(1 + group_select_mode).values.sum(2)
    closed = torch.ones_like(merit, dtype=torch.bool).scatter(1, best(merit, k_group), False)
    ids = best(groups.masked_fill(closed.unsqueeze(2), -torch.inf).flatten(1), k)
    weights = scores.gather(1, ids)
    if norm_type:
        weights = weights / (weights.sum(1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(x.dtype), ids.int(), scores


def npu_moe_init_routing_v2(
    x: Tensor, expert_idx: Tensor, *, expert_num: int, **_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    order = expert_idx.flatten().argsort(stable=True)
    totals = expert_idx.flatten().bincount(minlength=expert_num).cumsum(0)
    return x[order // expert_idx.shape[1]], order.argsort().int(), totals, torch.empty(len(order))


def npu_moe_token_unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor, *_: Any, **__: Any
) -> Tensor:
    answers = permuted_tokens[sorted_indices].view(*probs.shape, -1).float()
    return (answers * probs.unsqueeze(2)).sum(1).to(permuted_tokens.dtype)


def npu_grouped_matmul(
    x: Sequence[Tensor], weight: Sequence[Tensor], *, group_list: Tensor, **options: Any
) -> list[Tensor]:
    def own(name: str, part: int | slice) -> Any:
        return options[name][0][part] if options.get(name) else None

    results = []
    for expert, (start, stop) in enumerate(pairwise([0, *group_list.tolist()])):
        rows, matrix = x[0][start:stop], weight[0][expert]
        if (scale := own("scale", expert)) is not None:
            steps, dtype = own("per_token_scale", slice(start, stop)), options["output_dtype"]
            y = formulas.npu_quant_matmul(
                rows, matrix, scale, pertoken_scale=steps, output_dtype=dtype
            )
        elif (scale := own("antiquant_scale", expert)) is not None:
            offset, group = own("antiquant_offset", expert), len(matrix) // len(scale)
            y = formulas.npu_weight_quant_batchmatmul(
                rows, matrix, scale, offset, antiquant_group_size=group * (scale.ndim == 2)
            )
        else:
            y = (rows.float() @ matrix.float()).to(rows.dtype)
        results.append(y)
    return [torch.cat([*results, y.new_full((len(x[0]) - stop, y.shape[1]), torch.nan)])]


def pack_experts(weight: Tensor, int8_inputs: bool = False) -> Tensor:
    return weight
