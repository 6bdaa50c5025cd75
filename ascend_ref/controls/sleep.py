# Exported from notebooks/scaling/06_sleep.md; last synced as 9e900ba6a1b0.
"""Lend a worker's memory to another program, and take it back."""

import fnmatch
import gc
from collections.abc import Callable, Collection, Iterable

from torch import Tensor, UntypedStorage, nn
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput

from ascend_ref.controls import refuse
from ascend_ref.controls.tensors import tensors_of
from ascend_ref.device.base import Device
from ascend_ref.worker import Worker

logger = init_logger("vllm.ascend_ref")
TAGS = ("weights", "kv_cache")


class Sleeper:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.memory: dict[str, list[Tensor]] = {tag: [] for tag in TAGS}
        self.asleep: dict[str, Callable[[], None]] = {}  # each tag, and what wakes it

    def storages(self, tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
        storages = (self.device.storage(t) for t in tensors if t.device.type == self.device.type)
        return {storage.data_ptr(): storage for storage in storages}

    def sleep(self, tag: str, dropped: Iterable[Tensor]) -> None:
        """Release a tag's memory. All of it is saved but `dropped`, and their other views."""
        if tag not in self.asleep:
            lost = self.storages(dropped)
            kept = [s for at, s in self.storages(self.memory[tag]).items() if at not in lost]
            self.asleep[tag] = self.device.release(kept, list(lost.values()))
            gc.collect()
            self.device.trim()

    def wake(self, tags: Collection[str]) -> None:
        for tag in TAGS:
            if tag in tags and tag in self.asleep:
                self.asleep[tag]()
                del self.asleep[tag]


class SleepingWorker(Worker):
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        super().load_model(load_dummy_weights=load_dummy_weights)
        self.parameters = {name: p for name, p in self.get_model().named_parameters() if p.numel()}
        self.missing: set[str] = set()  # the parameters that were discarded, and not loaded since
        self.sleeper, self.lost_at_level_2 = Sleeper(self.hardware), self.discardable()
        for model in self.models:
            self.sleeper.memory["weights"] += tensors_of(model).values()

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        layers = nn.ModuleList(self.layers.values())
        before = self.sleeper.storages(tensors_of(layers).values())
        super().initialize_from_config(kv_cache_config)
        new = [t for t in tensors_of(layers).values() if self.sleeper.storages([t]).keys() - before]
        self.sleeper.memory["kv_cache"] = new

    def sleep(self, level: int = 1) -> None:
        if level not in (1, 2):
            raise ValueError(f"There is no sleep level {level}: choose 0, 1 or 2")
        lost = self.lost_at_level_2 if level == 2 else set()
        self.discard(["kv_cache"])
        self.sleeper.sleep("weights", [self.parameters[name] for name in lost])
        self.missing |= lost

    def discardable(self) -> set[str]:
        names, spared = self.parameters, set[str]()
        whole = self.parallel_config.pipeline_parallel_size == 1
        for glob in self.model_config.sleep_preserve_parameter_names:
            spared.update(found := fnmatch.filter(names, glob))
            if whole and not found and not glob.startswith("draft."):
                refuse(f"{glob} in sleep_preserve_parameter_names", "it matches no parameter")
        return names.keys() - spared

    def discard(self, tags: Collection[str]) -> None:
        if set(tags) != {"kv_cache"}:
            raise ValueError("Only kv_cache can be discarded. For the weights, sleep at level 2")
        self.drop_graphs()
        self.sleeper.sleep("kv_cache", self.sleeper.memory["kv_cache"])

    def drop_graphs(self) -> None:
        self.runner.settle(keep=0)
        for forward in self.forwards:
            forward.recordings.clear()

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        if self.sleeper.asleep:
            self.sleeper.wake(tags or TAGS)
            if not self.sleeper.asleep:
                self.compile_or_warm_up_model()

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        if scheduler_output.num_scheduled_tokens:
            self.wake_up()  # `resume_generation` restarts the scheduler and wakes nothing
            if self.missing:
                logger.warning_once("Generating with weights that were discarded: reload them")
        return super().execute_model(scheduler_output)

    def need_weights(self) -> None:
        if "weights" in self.sleeper.asleep:
            raise RuntimeError('The weights are asleep: call wake_up(tags=["weights"]) first')

    def add_lora(self, lora_request: LoRARequest) -> bool:
        self.need_weights()  # an adapter may carry a copy of the base, which is compared with it
        return super().add_lora(lora_request)
