# Exported from notebooks/engine/07_runner.md; last synced as b9c82fb47e08.
"""The loop of one step: follow the scheduler, launch the model, sample."""

from array import array
from collections.abc import Hashable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.tasks import SupportedTask
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from ascend_ref.device.base import Device
from ascend_ref.device.transfer import Transfer
from ascend_ref.layers.attention import PagedAttention
from ascend_ref.lora.router import Router
from ascend_ref.requests import Requests, Row, Share, in_flight
from ascend_ref.runner.batch import Span
from ascend_ref.runner.forward import Forward, Output, Prepared
from ascend_ref.runner.side import Side
from ascend_ref.runner.step import Step
from ascend_ref.sampling.grammar import apply_grammar
from ascend_ref.sampling.logprobs import PromptScores
from ascend_ref.sampling.sampler import Sampler, SamplingPlan


class Launched(NamedTuple):
    """What the first half of a step leaves for the second."""

    step: Step
    plan: SamplingPlan
    logits: Tensor | None
    fed: Tensor  # the token that each row of logits follows


class Runner:
    tasks: tuple[SupportedTask, ...] = ("generate",)

    def __init__(
        self,
        config: VllmConfig,
        device: Device,
        model: Any,
        layers: list[PagedAttention],
        forward: type[Forward] = Forward,
    ) -> None:
        self.config, self.device, self.model = config, device, model
        replica = config.parallel_config.data_parallel_index  # or all would draw the same samples
        self.requests = Requests(config.model_config.seed + replica)
        self.forward = forward(config, device, self.call_model, layers)
        self.router = Router(config, device, model)  # of LoRA adapters
        self.sampler = Sampler(config, device)
        self.sides: list[Side] = []
        self.launched: Launched | None = None
        self.unsettled: list[Step] = []

    def call_model(self, ids: Tensor, positions: Tensor) -> Tensor:
        arguments = {"input_ids": ids, "positions": positions, "inputs_embeds": None}
        for side in self.sides:
            side.supply(arguments)
        hidden: Tensor = self.model(**{"intermediate_tensors": None, **arguments})
        return hidden

    def settle(self, keep: int) -> None:
        """Wait until at most the `keep` newest steps are still in flight."""
        while len(self.unsettled) > keep:
            self.unsettled.pop(0).get_output()

    def follow(self, schedule: SchedulerOutput) -> list[Share]:
        self.settle(keep=0 if self.sampler.needs_history else 1)
        self.requests.follow(schedule)
        for side in self.sides:
            side.follow(schedule)
        return self.requests.take_shares(schedule)

    def prepare(self, shares: list[Share], transfer: Transfer, variant: Hashable) -> Prepared:
        """Stage the model's inputs, for the graphs that were captured as `variant`."""
        spans = [Span(r.tokens[start:end], start, r.blocks) for r, start, end, _ in shares]
        for side in self.sides:
            variant = variant if side.stage(shares, transfer) else side
        decoding = all(share.rows == share.end - share.start for share in shares)
        return self.forward.prepare(spans, transfer, decoding=decoding, variant=variant)

    def run(self, prepared: Prepared) -> Output:
        for side in self.sides:
            side.load()
        return self.forward.run(prepared)

    @torch.inference_mode()
    def launch(self, schedule: SchedulerOutput) -> ModelRunnerOutput | None:
        """The first half: upload the batch and launch the model, waiting for neither."""
        if not (shares := self.follow(schedule)):
            return EMPTY_MODEL_RUNNER_OUTPUT
        rows, picks, size = [], array("i"), 0
        for request, start, end, count in shares:
            size += end - start
            rows += [Row(request, position) for position in range(end - count, end)]
            picks.extend(range(size - count, size))

        step = Step(shares, transfer := Transfer(self.device))
        bank = self.router.choose(shares)
        prepared = self.prepare(shares, transfer, bank)
        routes = self.router.route(bank, shares, prepared.batch.size, transfer)
        plan = self.sampler.plan(rows, self.requests, transfer)
        scores = PromptScores(shares, transfer, self.sampler.mode, self.sampler.vocab)
        picked = None if len(rows) == size else transfer.stage(picks)
        transfer.send()

        with routes.tokens():
            ids, hidden = self.run(prepared)
        step.prompt_logprobs = scores.compute(hidden, self.model.compute_logits)
        if picked and rows:
            ids, hidden = ids.index_select(0, picked()), hidden.index_select(0, picked())
        with routes.rows():
            logits = self.model.compute_logits(hidden[: len(rows)]) if rows else None
        self.launched = Launched(step, plan, logits, ids)
        return None

    @torch.inference_mode()
    def sample(self, grammar: GrammarOutput | None) -> Step:
        """The second half: launch the sampler, and start its results on their way back."""
        assert self.launched is not None
        (step, plan, logits, fed), self.launched = self.launched, None
        if logits is not None:
            if grammar is not None:
                apply_grammar(logits, step.shares, grammar, step.transfer.sequel())
            sampled, step.logprobs = self.sampler.sample(logits, fed, plan)
            step.sampled = step.transfer.fetch(sampled)
            self.forward.feed(sampled[: self.forward.base])
            ends = accumulate(share.rows for share in step.shares)
            for share, end in zip(step.shares, ends, strict=True):
                if share.rows:
                    share.request.tokens.append(in_flight(end - 1))
        step.transfer.close()
        self.unsettled.append(step)
        return step
