# Exported from notebooks/operators/15_expert_kernels.md; last synced as 4e72e9513cd1.
"""Choosing experts, sorting tokens by their choices, and adding the answers up again."""

import math
from typing import Any

import torch
from torch import Tensor

from ascend_ref.host.compiler import Kernel
from ascend_ref.host.launch import launch, rows_of, share
from ascend_ref.host.simd import STRIP, Pointer, inline, load, move, routine, stack, store
from ascend_ref.host.vectors import exp, fma, splat, total


@routine
def strike(values: Pointer, count: int) -> tuple[int, float]:
    """Remove the first of the largest values. Returns where and what it was."""
    place, peak = 0, values[0]
    for i in range(1, count):
        if values[i] > peak:
            place, peak = i, values[i]
    values[place] = -math.inf
    return place, peak


@inline
def score(x: Pointer, count: int, sigmoid: int, out: Pointer) -> None:
    peak, sums = x[0], splat(0.0, STRIP)
    for i in range(count):
        peak = max(peak, x[i])
    for i in range(0, count, STRIP):
        sums = sums + exp(load(x + i, STRIP, count - i, -math.inf) - peak)
    for i in range(0, count, STRIP):
        logits = load(x + i, STRIP, count - i)
        scores = 1.0 / (1.0 + exp(0.0 - logits)) if sigmoid else exp(logits - peak) / total(sums)
        store(out + i, scores, count - i)


@Kernel
def choose(
    task: int, each: int, rows: int, count: int, x: Pointer, bias: Pointer, k: int, groups: int,
    open_groups: int, judges: int, sigmoid: int, factor: float, eps: float, weights: Pointer,
    ids: Pointer, scores: Pointer,
) -> None:  # fmt: skip
    biased, spare, merit = stack(2048, "float32"), stack(2048, "float32"), stack(64, "float32")
    size = count // groups
    for row in rows_of(task, each, rows):
        own, chosen = scores + row * count, ids + row * k
        score(x + row * count, count, sigmoid, own)
        for i in range(count):
            biased[i] = spare[i] = own[i] if bias is None else own[i] + bias[i]
        if open_groups < groups:
            for group in range(groups):
                merit[group] = 0.0
                for _ in range(judges):
                    merit[group] += strike(spare + group * size, size)[1]
            for i in range(count):
                spare[i] = -math.inf
            for _ in range(open_groups):
                first = strike(merit, groups)[0] * size
                move(spare + first, biased + first, size)
        whole = eps
        for j in range(k):
            chosen[j] = strike(spare, count)[0]
            whole += own[chosen[j]]
        for j in range(k):
            weights[row * k + j] = own[chosen[j]] * (factor / whole if sigmoid else factor)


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
    (rows, count), scores = x.shape, x.new_empty(x.shape, dtype=torch.float32)
    results = x.new_empty((rows, k)), x.new_empty((rows, k), dtype=torch.int32), scores
    inputs = count, x.contiguous(), None if bias is None else bias.contiguous(), k
    groups = group_count, k_group, 1 + group_select_mode
    scaling = norm_type, float(routed_scaling_factor), float(eps)
    launch(choose, *share(rows, count * k), *inputs, *groups, *scaling, *results)
    return results


@Kernel
def divide_rows(task: int, each: int, rows: int, width: int, x: Pointer, out: Pointer) -> None:
    for row in rows_of(task, each, rows):
        whole = 0.0
        for i in range(row * width, (row + 1) * width):
            whole += x[i]
        for i in range(row * width, (row + 1) * width):
            out[i] = x[i] / whole


def normalize(weights: Tensor) -> Tensor:
    (rows, width), out = weights.shape, weights.new_empty(weights.shape)
    launch(divide_rows, *share(rows, width), width, weights.contiguous(), out)
    return out


@Kernel
def count_choices(
    _: int, choices: int, ids: Pointer, count: int, index: Pointer, totals: Pointer
) -> None:
    for expert in range(count):
        totals[expert] = 0
    for i in range(choices):
        expert = min(max(ids[i], 0), count - 1)
        index[i] = totals[expert]
        totals[expert] += 1
    for expert in range(1, count):
        totals[expert] += totals[expert - 1]
    for i in range(choices):
        expert = min(ids[i], count - 1)
        index[i] += totals[expert - 1] if expert > 0 else 0


@Kernel
def spread_rows(
    task: int, each: int, rows: int, width: int, k: int, x: Pointer, index: Pointer, out: Pointer
) -> None:
    for choice in rows_of(task, each, rows):
        move(out + index[choice] * width, x + choice // k * width, width)


def npu_moe_init_routing_v2(
    x: Tensor, expert_idx: Tensor, *, expert_num: int, **_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    choices, width = expert_idx.numel(), x.shape[1]
    out, index = x.new_empty((choices, width)), expert_idx.new_empty(choices)
    totals = x.new_empty(expert_num, dtype=torch.int64)
    launch(count_choices, 1, choices, expert_idx.contiguous(), expert_num, index, totals)
    tasks = share(choices, width // 4)
    launch(spread_rows, *tasks, width, expert_idx.shape[1], x.contiguous(), index, out)
    return out, index, totals, x.new_empty(choices, dtype=torch.float32)


@Kernel
def combine_choices(
    task: int, each: int, tokens: int, width: int, k: int, rows: Pointer, index: Pointer,
    weights: Pointer, out: Pointer,
) -> None:  # fmt: skip
    for token in rows_of(task, each, tokens):
        for i in range(0, width, STRIP):
            sums = splat(0.0, STRIP)
            for choice in range(token * k, (token + 1) * k):
                row = rows + min(max(index[choice], 0), tokens * k - 1) * width
                sums = fma(load(row + i, STRIP, width - i), weights[choice], sums)
            store(out + (token * width + i), sums, width - i)


def npu_moe_token_unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor, *_: Any, **__: Any
) -> Tensor:
    (tokens, k), width = probs.shape, permuted_tokens.shape[1]
    out = permuted_tokens.new_empty((tokens, width))
    tensors = (tensor.contiguous() for tensor in (permuted_tokens, sorted_indices, probs))
    launch(combine_choices, *share(tokens, width * k), width, k, *tensors, out)
    return out
