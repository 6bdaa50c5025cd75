# Exported from notebooks/scaling/03_replicas.md; last synced as a10007f6ae14.
"""Bring every replica's tokens to the experts, and take each replica's results back to it."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import GroupCoordinator, get_dp_group, get_ep_group, get_tp_group

from ascend_ref.parallel.collectives import Collectives

UNEVEN: ContextVar[list[int]] = ContextVar("uneven")  # each replica's tokens, if they differ


def senders(sequence_parallel: bool) -> tuple[GroupCoordinator, list[int]]:
    """The ranks that hold different tokens, and how many each holds. Empty means as many."""
    sizes = UNEVEN.get([])
    if not sequence_parallel:
        return get_dp_group(), sizes
    ranks = get_tp_group().world_size
    return get_ep_group(), [-(-size // ranks) for size in sizes for _ in range(ranks)]


def padded(rows: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 0, 0, size - len(rows)))


class Communicator(Collectives):
    def collect(self, rows: Tensor, sequence_parallel: bool) -> Tensor:
        group, sizes = senders(sequence_parallel)
        if not sizes:
            return group.all_gather(rows, 0)
        parts = group.all_gather(padded(rows, max(sizes)), 0).chunk(len(sizes))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    def dispatch_router_logits(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        is_sequence_parallel: bool = False,
        extra_tensors: list[Tensor] | None = None,
    ) -> Any:
        assert extra_tensors is None, "only vLLM's own quantized kernels pass any"
        return tuple(self.collect(x, is_sequence_parallel) for x in (hidden_states, router_logits))

    def combine(self, hidden_states: Tensor, is_sequence_parallel: bool = False) -> Tensor:
        group, sizes = senders(is_sequence_parallel)
        if not sizes:
            return group.reduce_scatter(hidden_states, 0)
        parts = [padded(part, max(sizes)) for part in hidden_states.split_with_sizes(sizes)]
        return group.reduce_scatter(torch.cat(parts), 0)[: sizes[group.rank_in_group]]
