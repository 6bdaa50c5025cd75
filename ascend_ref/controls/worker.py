# Exported from notebooks/scaling/09_controls.md; last synced as 9f0a81763987.
"""The worker, with every call that vLLM can make to it besides those of loading and stepping."""

import hashlib
from collections.abc import Callable, Collection
from copy import copy
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import safetensors.torch
import torch
from vllm.config.profiler import validate_profile_prefix
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.utils import get_worker_rank_suffix
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import ShardedStateLoader, get_model_loader
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput

from ascend_ref.controls.fit import fitting
from ascend_ref.controls.profile import Stages, start_trace
from ascend_ref.controls.settings import read_settings
from ascend_ref.controls.sleep import TAGS, Sleeper
from ascend_ref.controls.tensors import tensors_of
from ascend_ref.controls.weights import Named, Skeleton, Weights
from ascend_ref.runner.batch import padding
from ascend_ref.worker import Worker

logger = init_logger("vllm.ascend_ref")
Result = TypeVar("Result")


class ControlledWorker(Worker):
    trace: Any = None  # between `start_profile` and `stop_profile`
    stages: Stages | None = None
    session: list[tuple[str, torch.Tensor]] | None = None  # an open update's unwritten tensors
    torn = False  # an update began and did not finish

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with fitting(self.hardware):
            super().load_model(load_dummy_weights=load_dummy_weights)
        self.model_runner: Any = self.runner  # where trainers' worker extensions look for the model
        self.weights = Weights(self.vllm_config, self.get_model())
        self.runner.model.load_weights = self.load_weights
        self.checkpoint = copy(self.model_config)  # what `reload_weights` reads
        self.sleeper = Sleeper(self.hardware)
        for model in [self.get_model(), *(self.drafter.models if self.drafter else ())]:
            self.sleeper.memory["weights"] += tensors_of(model).values()
        timed = read_settings(self.vllm_config).step_profile
        if timed or self.vllm_config.profiler_config.profiler:
            self.stages = Stages(self.runner, self.speculator, timed)

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        if blocks := self.cache_config.num_gpu_blocks_override:
            wanted = max((tensor.size for tensor in kv_cache_config.kv_cache_tensors), default=0)
            if wanted > self.hardware.spare_bytes(1.0):
                refuse(
                    f"A cache of {blocks:,} blocks",
                    "it does not fit. Lower num_gpu_blocks_override",
                )
        layers = torch.nn.ModuleList(self.layers.values())
        before = tensors_of(layers)
        super().initialize_from_config(kv_cache_config)
        old = self.sleeper.storages(before.values())
        new = [t for t in tensors_of(layers).values() if self.sleeper.storages([t]).keys() - old]
        self.sleeper.memory["kv_cache"] = new

    def sleep(self, level: int = 1) -> None:
        if level not in (1, 2):
            raise ValueError(f"There is no sleep level {level}: choose 0, 1 or 2")
        names, lost = self.weights.parameters, set[str]()
        if level == 2:
            spared = self.model_config.sleep_preserve_parameter_names
            lost = {name for name in names if not any(fnmatch(name, glob) for glob in spared)}
        self.discard(["kv_cache"])
        self.sleeper.sleep("weights", [names[name] for name in lost])
        self.weights.missing |= lost

    def discard(self, tags: Collection[str]) -> None:
        if set(tags) != {"kv_cache"}:
            raise ValueError("Only kv_cache can be discarded. For the weights, sleep at level 2")
        self.drop_graphs()
        self.sleeper.sleep("kv_cache", self.sleeper.memory["kv_cache"])

    def drop_graphs(self) -> None:
        self.runner.settle(keep=0)
        for forward in [self.runner.forward, *(self.drafter.forwards if self.drafter else ())]:
            forward.recordings.clear()

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        if self.sleeper.asleep:
            self.sleeper.wake(tags or TAGS)
            if not self.sleeper.asleep:
                self.compile_or_warm_up_model()

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        if scheduler_output.num_scheduled_tokens:
            self.wake_up()  # `resume_generation` restarts the scheduler and wakes nothing
            if self.weights.missing:
                logger.warning_once("Generating with weights that were discarded: reload them")
            if self.trace:
                self.trace.step()
        return super().execute_model(scheduler_output)

    def need_weights(self) -> None:
        if "weights" in self.sleeper.asleep:
            raise RuntimeError('The weights are asleep: call wake_up(tags=["weights"]) first')

    def add_lora(self, lora_request: LoRARequest) -> bool:
        self.need_weights()  # an adapter may carry a copy of the base, which is compared with it
        return super().add_lora(lora_request)

    def load_weights(self, weights: Named) -> set[str] | None:
        self.need_weights()
        loaded = self.weights.load(weights)
        self.synchronize_device()  # the sender may now reuse its buffers
        return loaded

    def apply_model(self, fn: Callable[[torch.nn.Module], Result]) -> Result:
        self.need_weights()
        before = self.sleeper.storages(self.get_model().parameters()).keys()
        try:
            return super().apply_model(fn)
        finally:
            moved = self.sleeper.storages(self.get_model().parameters()).keys() != before
            if moved and not self.sleeper.asleep:
                self.drop_graphs()
                self.hardware.trim()
                self.compile_or_warm_up_model()

    def reload_weights(
        self,
        weights_iterator: Named | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        if not is_checkpoint_format:
            refuse("is_checkpoint_format=False", "a layout on the device is the backend's own")
        checkpoint, options = copy(self.checkpoint), copy(self.load_config)
        if weights_iterator is None:
            if weights_path:
                checkpoint.model, checkpoint.revision = weights_path, None
                checkpoint.model_weights = ""
            if options.load_format == "dummy":
                options.load_format = "auto"
            loader = get_model_loader(options)
            weights_iterator = loader.get_all_weights(checkpoint, self.get_model())
        self.need_weights()
        self.torn = True
        self.load_weights(weights_iterator)
        self.checkpoint, self.torn = checkpoint, False

    def init_weight_transfer_engine(self, init_info: dict[str, Any] | None = None) -> None:
        if self.vllm_config.weight_transfer_config is None:
            refuse("Weight transfer", "the engine was started without --weight-transfer-config")
        if init_info:
            refuse(f"init_info with {', '.join(init_info)}", "this backend needs no connection")

    def start_weight_update(self) -> None:
        self.init_weight_transfer_engine()
        self.need_weights()
        if self.session is not None:
            refuse("start_weight_update", "an update is open. Call finish_weight_update")
        self.session, self.torn = [], True

    def update_weights(self, update_info: dict[str, Any]) -> None:
        held, transfer = self.end_session(), self.vllm_config.weight_transfer_config
        key = "path" if transfer and transfer.backend == "file" else "weights"
        if not isinstance(update_info, dict) or set(update_info) != {key}:
            refuse("This update_info", f'it must have the one key "{key}". Start the update again')
        weights = update_info[key]
        if key == "path":
            weights = safetensors.torch.load_file(weights).items()
        if self.weights.skeleton:
            self.load_weights(weights)
        else:
            held += [(name, tensor.detach().to("cpu", copy=True)) for name, tensor in weights]
        self.session = held

    def finish_weight_update(self) -> None:
        if held := self.end_session():
            self.load_weights(held)
        self.torn = False

    def end_session(self) -> list[tuple[str, torch.Tensor]]:
        held, self.session = self.session, None
        if held is None:
            refuse("This call", "no update is open. Call start_weight_update first")
        return held

    def shutdown_weight_transfer_engine(self) -> None:
        self.session = None

    def has_incomplete_weight_update(self) -> bool:
        return self.torn or bool(self.weights.missing)

    def compute_weight_checksums(self) -> dict[str, str]:
        self.need_weights()
        pipeline, tensor = get_pp_group().rank_in_group, get_tp_group().rank_in_group
        rank = f"dp{self.parallel_config.data_parallel_index}:pp{pipeline}:pcp0:tp{tensor}:"
        return {
            rank + name: hashlib.sha256(
                weight.detach().cpu().clone().flatten().view(torch.uint8).numpy().data
            ).hexdigest()
            for name, weight in self.weights.parameters.items()
        }

    @torch.no_grad()
    def reset_weights(self) -> None:
        self.need_weights()
        for weight in self.weights.parameters.values():
            self.hardware.overwrite(weight, torch.zeros(weight.shape, dtype=weight.dtype))
        self.weights.missing = set(self.weights.parameters)

    def save_sharded_state(
        self, path: str, pattern: str | None = None, max_size: int | None = None
    ) -> None:
        self.need_weights()
        if not self.weights.skeleton:
            refuse("save_sharded_state", "this model's weights were transformed as they loaded")
        twin = Skeleton(self.vllm_config, self.weights.tensors)
        for name, parameter in twin.model.named_parameters():
            parameter.data = twin.read(name).cpu().contiguous()
        Path(path).mkdir(parents=True, exist_ok=True)
        ShardedStateLoader.save_model(twin.model, path, pattern, max_size)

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

    @torch.inference_mode()
    def probe_forward(self) -> str | None:
        """For `/health_generate`: None if the model can run, and otherwise why not."""
        try:
            forward = self.runner.forward
            forward.call(forward.upload(forward.lay_out(padding(2, 2))))
            self.synchronize_device()
        except Exception as error:
            return repr(error)
        return None

    def checkpoint_prepare(self) -> None:
        """The cache is released by now. To raise would leave the engine paused for good."""
        logger.warning("The engine is paused, but its process is not fit for a snapshot")

    def checkpoint_restore(self) -> None:
        """Nothing more was released, and the engine wakes the rest itself."""

    def start_draft_weight_update(self) -> None:
        refuse("An update of the drafter", "it is not built. A stale drafter costs only speed")

    def save_tensorized_model(self, tensorizer_config: object) -> None:
        refuse("save_tensorized_model", "it is not built. Use save_sharded_state")

    def update_config(self, overrides: dict[str, Any]) -> None:
        refuse("update_config", "it is not built. Give reload_weights a weights_path")


def refuse(what: str, reason: str) -> NoReturn:
    raise ValueError(f"{what} is refused: {reason}")
