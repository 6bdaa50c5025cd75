# Exported from notebooks/scaling/08_scheduling.md; last synced as 51a3c9f4b481.
"""Two ways to settle the contest between new prompts and running answers."""

import time
from collections import deque
from typing import Any, NamedTuple

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput

from ascend_ref.controls.settings import read_settings
from ascend_ref.lora.scheduler import AdapterScheduler


class PrefillFirst(AdapterScheduler):
    """Running answers wait for as long as any prompt can make progress."""

    stuck: tuple[int, int] | None = None  # the queues' lengths when waiting last proved useless

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        running, waiting = counts = self.get_request_counts()
        answering = [request for request in self.running if not request.is_prefill_chunk]
        admitting = waiting and running < self.max_num_running_reqs
        hold = (admitting or len(answering) < running) and counts != self.stuck
        for request in answering if hold else ():
            later = self.current_step + 2  # the step being scheduled is `current_step + 1`
            request.next_decode_eligible_step = max(request.next_decode_eligible_step, later)
        output = super().schedule(*args, **kwargs)
        if hold or output.scheduled_new_reqs:
            self.stuck = None if output.num_scheduled_tokens else counts
        return output


class AsyncPrefillFirst(PrefillFirst, AsyncScheduler):
    """The same, for asynchronous scheduling."""


LEAST_PROMPT = 16  # tokens of a step that go to prompts, however slow the steps are


class Issued(NamedTuple):
    time: float
    tokens: int
    has_prompt: bool


class Paced(AdapterScheduler):
    """While anyone is reading an answer, prompts get as many tokens as fit the target time."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.target = read_settings(self.vllm_config).target_token_ms / 1000
        self.most, self.budget = self.max_num_scheduled_tokens, float(LEAST_PROMPT)
        self.issued: deque[Issued] = deque()  # the steps whose results are still to come
        self.clock, self.last_result = time.perf_counter, 0.0

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        answers = sum(1 + len(r.spec_token_ids) for r in self.running if not r.is_prefill_chunk)
        budget = max(int(self.budget), answers + LEAST_PROMPT) if answers else self.most
        self.max_num_scheduled_tokens = min(budget, self.most)
        output = super().schedule(*args, **kwargs)
        if tokens := output.total_num_scheduled_tokens:
            self.issued.append(Issued(self.clock(), tokens, tokens > answers))
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if scheduler_output.total_num_scheduled_tokens:
            began, self.last_result = max(self.issued[0].time, self.last_result), self.clock()
            room = self.target / max(self.last_result - began, 1e-9)
            sizes = [step.tokens for step in self.issued]
            if room > 1:
                self.budget = max(self.budget, min(sizes) * min(room, 2))
            elif any(step.has_prompt for step in self.issued):
                self.budget = min(self.budget, max(sizes) * room)
            self.issued.popleft()
        return super().update_from_output(scheduler_output, model_runner_output)


class AsyncPaced(Paced, AsyncScheduler):
    """The same, for asynchronous scheduling."""
