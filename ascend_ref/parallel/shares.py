# Exported from notebooks/features/02_lora.md; last synced as fd69abba1055.
"""Which rows and columns of a checkpoint's matrices one of vLLM's layers holds on this rank."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding


class Part(NamedTuple):
    """The inputs or the outputs of a matrix."""

    size: int  # in the checkpoint
    own: Tensor  # the indices that this rank holds


def split(size: int, ranks: int = 1, rank: int = 0) -> Part:
    each = size // ranks
    return Part(size, torch.arange(each * rank, each * (rank + 1)))


def input_part(layer: Any) -> Part:
    if isinstance(layer, RowParallelLinear):
        return split(layer.input_size, layer.tp_size, layer.tp_rank)
    return split(layer.input_size)


def output_parts(layer: Any) -> list[Part]:
    """One for each projection that was fused into the layer, or one for a vocabulary."""
    if isinstance(layer, VocabParallelEmbedding):
        shard = layer.shard_indices
        words = torch.arange(shard.org_vocab_start_index, shard.org_vocab_end_index)
        return [Part(layer.org_vocab_size, words)]
    if not isinstance(layer, ColumnParallelLinear):
        return [split(size) for size in layer.output_partition_sizes]
    copies = [1] * len(layer.output_partition_sizes)
    if isinstance(layer, QKVParallelLinear):
        copies[1:3] = [layer.num_kv_head_replicas] * 2
    return [
        split(own * layer.tp_size // count, layer.tp_size // count, layer.tp_rank // count)
        for own, count in zip(layer.output_partition_sizes, copies, strict=True)
    ]


def joined(parts: Sequence[Part]) -> Part:
    size, own = 0, []
    for part in parts:
        own.append(size + part.own)
        size += part.size
    return Part(size, torch.cat(own))
