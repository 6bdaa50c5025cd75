# Exported from notebooks/scaling/03_replicas.md; last synced as 18068c7c1c50.
"""Replicas that share their experts run every pass together, and in the same way."""

from collections.abc import Hashable, Iterable
from typing import Any, cast

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import get_dp_group

from ascend_ref.device.transfer import Transfer
from ascend_ref.parallel.dispatch import UNEVEN
from ascend_ref.runner.batch import Span, padding
from ascend_ref.runner.forward import Forward, Output, Prepared
from ascend_ref.runner.graphs import GraphPlan


def vote(*numbers: int) -> Any:
    """For each of the numbers, the list of what every replica said."""
    replicas = get_dp_group()
    votes = torch.zeros(len(numbers), replicas.world_size, dtype=torch.int32)
    votes[:, replicas.rank_in_group] = torch.tensor(numbers)
    torch.distributed.all_reduce(votes, group=replicas.cpu_group)
    return votes.tolist()


def common_graph(
    plan: GraphPlan, sizes: list[int], decoding: bool
) -> tuple[CUDAGraphMode, int] | None:
    choice = plan.choose(max(sizes), decoding)
    return choice if choice and choice[1] - min(sizes) + 2 <= plan.most_padding else None


class Lockstep(Forward):
    def prepare(
        self, spans: list[Span], transfer: Transfer, *, decoding: bool, variant: Hashable = None
    ) -> Prepared:
        tokens = sum(len(span.tokens) for span in spans)
        captured = any(key[1] == variant for key in cast(Iterable[Any], self.recordings))
        self.sizes, decodes, graphs = vote(tokens + self.least_padding, decoding, captured)
        choice = common_graph(self.plan, self.sizes, all(decodes))
        if choice is None or not all(graphs):  # ask for a variant that was never captured
            return super().prepare(spans, transfer, decoding=decoding, variant=NotImplemented)
        batch = self.pad(spans, choice[1] - tokens, choice[1])
        return Prepared(batch, transfer.stage(batch.words), self.recordings[choice, variant])

    def run(self, prepared: Prepared) -> Output:
        before = UNEVEN.set(self.sizes if len(set(self.sizes)) > 1 else [])
        try:
            return super().run(prepared)
        finally:
            UNEVEN.reset(before)


def forward_for(config: VllmConfig) -> type[Forward]:
    shares_experts = config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe
    return Lockstep if shares_experts else Forward


@torch.inference_mode()
def idle(forward: Forward) -> None:
    """Run one token of padding, so that this replica's experts serve the others."""
    prepared = forward.prepare(padding(1), transfer := Transfer(forward.device), decoding=True)
    transfer.send()
    forward.run(prepared)
    transfer.close()
    transfer.wait()
