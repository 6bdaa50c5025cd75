# Exported from notebooks/scaling/02_pipelines.md; last synced as 6349e1f8ebba.
"""Stages of a pipeline: hidden states go forward between devices, and tokens back between CPUs."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch
import torch.distributed as dist
from vllm.distributed import get_pp_group
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from ascend_ref.device.transfer import Transfer
from ascend_ref.models.pooling import PoolingRunner
from ascend_ref.requests import Share, in_flight
from ascend_ref.runner.runner import Runner
from ascend_ref.runner.side import Side
from ascend_ref.runner.step import Step


def count_tokens(shares: list[Share]) -> int:
    return sum(share.end - share.start for share in shares)


class Inbox(Side):
    """What the stage before has computed, at an address that graphs can remember."""

    def __init__(self, runner: Runner) -> None:
        rows, dtype = runner.forward.most_tokens, runner.config.model_config.dtype
        self.states = runner.model.make_empty_intermediate_tensors(rows, dtype, runner.device.type)

    def stage(self, shares: list[Share], transfer: Transfer) -> bool:
        self.tokens = count_tokens(shares)
        return True

    def load(self) -> None:
        stages = get_pp_group()
        for _, buffer in sorted(self.states.items()):
            dist.recv(buffer[: self.tokens], stages.prev_rank, stages.device_group)

    def supply(self, arguments: dict[str, Any]) -> None:
        arguments["intermediate_tensors"] = self.states[: arguments["positions"].shape[-1]]


class LastStage(Runner):
    @cached_property
    def courier(self) -> ThreadPoolExecutor:
        devices = torch.get_device_module(self.device.type)
        card = self.forward.inputs.device  # a new thread starts on card 0
        return ThreadPoolExecutor(1, initializer=devices.set_device, initargs=(card,))

    def sample(self, grammar: GrammarOutput | None) -> Step:
        step = super().sample(grammar)
        if step.sampled is not None:
            self.courier.submit(self.tell, step)
        return step

    def tell(self, step: Step) -> None:
        step.get_output()
        stages = get_pp_group()
        for rank in stages.ranks[:-1]:
            dist.send(cast(torch.Tensor, step.sampled), rank, stages.cpu_group)


@dataclass
class Awaited(Step):
    """A step whose samples come from the last stage, and not from this one's device."""

    arrival: Any = None

    def settle(self) -> ModelRunnerOutput:
        if self.arrival is None:  # nothing was sampled
            return EMPTY_MODEL_RUNNER_OUTPUT
        self.arrival.wait()
        return super().settle()


class EarlyStage(Runner):
    @torch.inference_mode()
    def launch(self, schedule: SchedulerOutput) -> Any:
        if not (shares := self.follow(schedule)):
            return None
        step = Awaited(shares, transfer := Transfer(self.device))
        bank = self.router.choose(shares)
        prepared = self.prepare(shares, transfer, bank)
        routes = self.router.route(bank, shares, prepared.batch.size, transfer)
        transfer.send()
        with routes.tokens():
            states = self.run(prepared).hidden
        for _, state in sorted(states.items()):
            get_pp_group().send(state[: count_tokens(shares)].contiguous())
        transfer.close()
        self.unsettled.append(step)

    def sample(self, grammar: GrammarOutput | None) -> Step:
        step, stages = cast(Awaited, self.unsettled[-1]), get_pp_group()
        sampling = [share for share in step.shares if share.rows]
        for row, share in enumerate(sampling):
            share.request.tokens.append(in_flight(row))
        if sampling:
            step.sampled = torch.empty(len(sampling), dtype=torch.int32)
            step.arrival = dist.irecv(step.sampled, stages.last_rank, stages.cpu_group)
        return step

    def settle(self, keep: int) -> None:
        """The runner keeps one step in flight, and a pipeline one more for each stage."""
        super().settle(keep and keep + get_pp_group().world_size)

    def follow(self, schedule: SchedulerOutput) -> list[Share]:
        due = schedule.num_scheduled_tokens
        for step in self.unsettled:
            if any(share.rows and share.request.id in due for share in step.shares):
                step.get_output()
        return super().follow(schedule)


class EarlyPoolingStage(EarlyStage, PoolingRunner):
    """Nothing comes back to it, since the engine never asks a pooling model to sample."""


def stage_of(kind: type[Runner]) -> type[Runner]:
    """The runner of this rank, where a single rank's would be `kind`."""
    stages = get_pp_group()
    if not stages.is_last_rank:
        return EarlyStage if kind is Runner else EarlyPoolingStage
    return LastStage if kind is Runner and stages.world_size > 1 else kind


def sides(runner: Runner) -> list[Side]:
    return [] if get_pp_group().is_first_rank else [Inbox(runner)]
