# Exported from notebooks/engine/06_batches.md; last synced as 81b5ad5b208d.
"""What the worker remembers of each request. The scheduler sends only changes."""

import random
from array import array
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import LogprobsTensors


@dataclass(eq=False)
class Request:
    id: str
    params: SamplingParams
    seed: int
    lora: LoRARequest | None
    prompt_length: int
    tokens: "array[int]"  # the prompt, then the output. The last may be `in_flight`
    blocks: list["array[int]"]  # a table for each group of layers. Most models have one
    computed: int  # how many tokens are in the KV cache, or on their way there
    pooling: PoolingParams | None = None
    media: list[MultiModalFeatureSpec] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)  # guesses at the tokens to come
    prompt_logprobs: list[LogprobsTensors] = field(default_factory=list)  # one for each chunk

    @cached_property
    def distinct_prompt(self) -> "array[int]":
        return array("i", np.unique(self.tokens[: self.prompt_length]).tobytes())


def in_flight(row: int) -> int:
    """Stands in for the token that row `row` of the last step sampled, until it arrives."""
    return ~row


class Share(NamedTuple):
    """One request's part of a step: it feeds `tokens[start:end]` to the model."""

    request: Request
    start: int
    end: int
    rows: int  # its last `rows` tokens get logits: none mid-prompt, else one and one a draft


class Row(NamedTuple):
    """One row of logits. It predicts what follows `request.tokens[position]`."""

    request: Request
    position: int

    @property
    def generated(self) -> int:
        """How many output tokens precede the one being predicted."""
        return self.position + 1 - self.request.prompt_length


def departed(schedule: SchedulerOutput) -> set[str]:
    """The requests that have finished, were aborted, or were preempted."""
    return schedule.finished_req_ids.union(schedule.preempted_req_ids or ())


class Requests(dict[str, Request]):
    def __init__(self, seed: int) -> None:
        self.seeds = random.Random(seed)
        self.splits = [1]  # for each group, how many of our blocks make one of the scheduler's

    def grant(self, request: Request, blocks: tuple[list[int], ...]) -> None:
        for table, ids, split in zip(request.blocks, blocks, self.splits, strict=True):
            table.extend(block * split + part for block in ids for part in range(split))

    def follow(self, schedule: SchedulerOutput) -> None:
        """Apply the scheduler's changes. A preempted request comes back as a new one."""
        for request_id in departed(schedule):
            self.pop(request_id, None)
        for new in schedule.scheduled_new_reqs:
            params = new.sampling_params or SamplingParams()
            assert new.prompt_token_ids is not None
            self[new.req_id] = Request(
                id=new.req_id,
                params=params,
                seed=self.seeds.getrandbits(64) if params.seed is None else params.seed % 2**64,
                lora=new.lora_request,
                prompt_length=len(new.prompt_token_ids),
                tokens=array("i", new.prefill_token_ids),
                blocks=[array("i") for _ in new.block_ids],
                computed=new.num_computed_tokens,
                pooling=new.pooling_params,
                media=list(new.mm_features),
            )
            self.grant(self[new.req_id], new.block_ids)
        known = schedule.scheduled_cached_reqs
        for request_id, blocks in zip(known.req_ids, known.new_block_ids, strict=True):
            if blocks:
                self.grant(self[request_id], blocks)

    def take_shares(self, schedule: SchedulerOutput) -> list[Share]:
        """Advance each scheduled request. Its drafts join its tokens until they are judged."""
        shares = []
        for request_id, count in schedule.num_scheduled_tokens.items():
            request, drafts = self[request_id], 0
            if room := len(schedule.scheduled_spec_decode_tokens.get(request_id, ())):
                drafts = min(room, len(request.drafts))
                request.tokens.extend(request.drafts[:drafts])
            start = request.computed
            end = request.computed = start + count - room + drafts
            shares.append(Share(request, start, end, drafts + (end == len(request.tokens))))
        return shares
