# Exported from notebooks/features/13_shares.md; last synced as 3ba4b40e4361.
"""Cut a quantized weight down to one rank's share of it."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ascend_ref.parallel.shares import input_part
from ascend_ref.quantization.weights import Weight


def own_heads(channels: Tensor, width: int) -> Tensor:
    """This rank's `width` entries of the last dimension, which covers every KV head."""
    shares, group = channels.shape[-1] // width, get_tp_group()
    return channels.narrow(-1, group.rank_in_group * shares // group.world_size * width, width)


UNIT = 32  # the operators take groups in multiples of this


def regroup(weight: Weight, parents: Tensor, size: int, **changes: Any) -> Weight:
    """New groups of `size`, each with the scale and zero point of the old one that it names."""
    scales, zeros = weight.scales[:, parents], weight.zeros[:, parents]
    return replace(weight, scales=scales, zeros=zeros, group=size * (len(parents) > 1), **changes)


def input_share(weight: Weight, start: int, stop: int) -> Weight:
    """The weight that multiplies `x[:, start:stop]`."""
    values, size = weight.values[:, start:stop], math.gcd(weight.group, start, stop)
    if not weight.group:
        return replace(weight, values=values)
    if weight.order is not None or size % UNIT:
        return scattered_share(weight, start, stop)
    return regroup(weight, torch.arange(start, stop, size) // weight.group, size, values=values)


def scattered_share(weight: Weight, start: int, stop: int) -> Weight:
    inputs = torch.arange(weight.values.shape[1]) if weight.order is None else weight.order
    (own,) = ((start <= inputs) & (inputs < stop)).nonzero(as_tuple=True)
    groups = own // weight.group
    members = groups.bincount()
    filling = -members % UNIT
    places = torch.arange(len(own)) + (filling.cumsum(0) - filling)[groups]
    parents = torch.repeat_interleave((members + filling) // UNIT)

    values = weight.zeros[:, parents].to(torch.int8).repeat_interleave(UNIT, 1)
    order = torch.zeros(values.shape[1], dtype=torch.int64)
    values[:, places], order[places] = weight.values[:, own], inputs[own] - start
    return regroup(weight, parents, UNIT, values=values, order=order)


def cut(weight: Weight, outputs: Tensor, layer: Any) -> Weight:
    if isinstance(layer, RowParallelLinear) and layer.tp_size > 1:
        inputs = input_part(layer).own
        return input_share(weight, int(inputs[0]), int(inputs[-1]) + 1)
    if isinstance(layer, VocabParallelEmbedding):  # vLLM discards the logits of the padding
        outputs = pad(outputs, (0, layer.num_embeddings_per_partition - len(outputs)))
    return weight.rows(outputs)
