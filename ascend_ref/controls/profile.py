# Exported from notebooks/scaling/09_controls.md; last synced as cfa60d27ffd5.
"""Time the stages of a step, and record traces. Neither is in a step's way until it is asked."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import ProfilerConfig

from ascend_ref.device.base import Device
from ascend_ref.runner.runner import Runner
from ascend_ref.speculation.speculator import Speculator

STAGES = ("prepare", "forward", "sample", "draft")


class Stages:
    """Names each stage in traces and, if `timed`, adds up the time that it takes."""

    def __init__(self, runner: Runner, speculator: Speculator | None, timed: bool) -> None:
        self.device, self.timed, self.clock = runner.device, timed, time.perf_counter
        self.seconds, self.calls = dict.fromkeys(STAGES, 0.0), Counter[str]()
        self.current: str | None = None
        self.since = 0.0
        for owner, method, stage in [
            (runner, "launch", "prepare"),
            (runner.forward, "run", "forward"),
            (runner.model, "compute_logits", "forward"),
            (runner, "sample", "sample"),
            (speculator, "propose", "draft"),
        ]:
            if hasattr(owner, method):
                setattr(owner, method, self.watch(getattr(owner, method), method, stage))

    def watch(self, function: Callable[..., Any], name: str, stage: str) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            self.calls[name] += 1
            outer = self.switch(stage)
            try:
                with torch.profiler.record_function(stage):
                    return function(*args, **kwargs)
            finally:
                self.switch(outer)

        return watched

    def switch(self, stage: str | None) -> str | None:
        """Charge the time so far to the present stage, and return it."""
        if self.timed:
            self.device.mark()()
            now = self.clock()
            if self.current:
                self.seconds[self.current] += now - self.since
            self.since = now
        before, self.current = self.current, stage
        return before

    def take(self) -> dict[str, float]:
        """The number of steps since the last call, and each stage's mean in milliseconds."""
        steps = self.calls["run"]
        means = {stage: 1000 * total / max(steps, 1) for stage, total in self.seconds.items()}
        self.seconds, self.calls = dict.fromkeys(STAGES, 0.0), Counter()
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
    zipped = {"use_gzip": config.torch_profiler_use_gzip} if tools is torch.profiler else {}
    options = {
        "schedule": schedule,
        "on_trace_ready": tools.tensorboard_trace_handler(
            config.torch_profiler_dir, name, **zipped
        ),
        "record_shapes": config.torch_profiler_record_shapes,
        "profile_memory": config.torch_profiler_with_memory,
        "with_stack": config.torch_profiler_with_stack,
        "with_flops": config.torch_profiler_with_flops,
    }
    profiler = tools.profile(**options | extras)
    profiler.start()
    return profiler
