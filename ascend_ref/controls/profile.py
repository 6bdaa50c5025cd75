# Exported from notebooks/scaling/09_controls.md; last synced as ec14a7d4b58d.
"""Time the stages of a step, and record traces. Neither is in a step's way until it is asked."""

import time
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import ProfilerConfig
from vllm.config.profiler import validate_profile_prefix
from vllm.distributed.utils import get_worker_rank_suffix
from vllm.logger import init_logger
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from ascend_ref.controls import refuse
from ascend_ref.controls.settings import read_settings
from ascend_ref.device.base import Device
from ascend_ref.runner.runner import Runner
from ascend_ref.worker import Worker

logger = init_logger("vllm.ascend_ref")
STAGES = ("prepare", "forward", "sample", "draft")
METHODS = ("launch", "run", "sample", "propose")  # in which they begin


class Stages:
    """Names each stage in traces and, if `timed`, adds up the time that it takes."""

    def __init__(self, runner: Runner, speculator: object, timed: bool) -> None:
        self.device, self.timed = runner.device, timed
        self.seconds, self.steps = dict.fromkeys(STAGES, 0.0), 0
        self.current: str | None = None
        self.since = 0.0
        methods = zip((runner, runner, runner, speculator), METHODS, STAGES, strict=True)
        for owner, method, stage in methods:
            if owner:
                setattr(owner, method, self.watch(getattr(owner, method), stage))

    def watch(self, function: Callable[..., Any], stage: str) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            self.steps += stage == "forward"
            self.switch(stage)
            with torch.profiler.record_function(stage):
                result = function(*args, **kwargs)
            if stage != "forward":
                self.switch(None)
            return result

        return watched

    def switch(self, stage: str | None) -> None:
        """Charge the time so far to the present stage, and begin another."""
        if self.timed:
            self.device.mark()()
            now = time.perf_counter()
            if self.current:
                self.seconds[self.current] += now - self.since
            self.current, self.since = stage, now

    def take(self) -> dict[str, float]:
        """The number of steps since the last call, and each stage's mean in milliseconds."""
        steps = self.steps
        means = {stage: 1000 * total / max(steps, 1) for stage, total in self.seconds.items()}
        self.seconds, self.steps = dict.fromkeys(STAGES, 0.0), 0
        return {"steps": steps, **means}


def start_trace(
    device: Device, config: ProfilerConfig, name: str, delay: int, most: int, extras: dict[str, Any]
) -> Any:
    """A running profiler. Call its `step` before each step, and `stop` at the end."""
    tools, schedule = device.profiler, None
    idle = config.wait_iterations + config.warmup_iterations
    if idle or delay or most:
        active = min(most or 1 << 60, config.active_iterations if idle else 1 << 60)
        schedule = tools.schedule(
            skip_first=max(delay, 1),  # its step 0 ends before our first begins
            wait=config.wait_iterations,
            warmup=config.warmup_iterations,
            active=active,
            repeat=1,
        )
    writer = device.trace_writer(config.torch_profiler_dir, name, config.torch_profiler_use_gzip)
    options = {
        "schedule": schedule,
        "on_trace_ready": writer,
        "record_shapes": config.torch_profiler_record_shapes,
        "profile_memory": config.torch_profiler_with_memory,
        "with_stack": config.torch_profiler_with_stack,
        "with_flops": config.torch_profiler_with_flops,
    }
    profiler = tools.profile(**options | extras)
    profiler.start()
    return profiler


class ProfiledWorker(Worker):
    trace: Any = None  # between `start_profile` and `stop_profile`
    stages: Stages | None = None

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        super().load_model(load_dummy_weights=load_dummy_weights)
        timed = read_settings(self.vllm_config).step_profile
        if timed or self.vllm_config.profiler_config.profiler:
            self.stages = Stages(self.runner, self.speculator, timed)

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        if self.trace and scheduler_output.num_scheduled_tokens:
            try:
                self.trace.step()
            except Exception:
                logger.exception("The profiler failed, and has been given up")
                self.trace = None
        return super().execute_model(scheduler_output)

    def step_profile(self) -> dict[str, float]:
        if not (self.stages and self.stages.timed):
            refuse("step_profile", 'start with {"step_profile": true} in --additional-config')
        return self.stages.take()

    def profile(
        self,
        is_start: bool = True,
        profile_prefix: str | None = None,
        *,
        delay_iterations: int | None = None,
        max_iterations: int | None = None,
        profiler_kwargs: dict[str, Any] | None = None,
    ) -> None:
        if not (config := self.vllm_config.profiler_config).profiler:
            refuse("Profiling", "the engine was started without --profiler-config")
        if is_start and not self.trace:
            parts = validate_profile_prefix(profile_prefix), get_worker_rank_suffix(self.rank)
            delay = config.delay_iterations if delay_iterations is None else delay_iterations
            most = config.max_iterations if max_iterations is None else max_iterations
            name = "_".join(filter(None, parts))
            self.trace = start_trace(
                self.hardware, config, name, delay, most, profiler_kwargs or {}
            )
        elif not is_start and self.trace:
            trace, self.trace = self.trace, None
            trace.stop()
