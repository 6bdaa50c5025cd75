# Exported from notebooks/scaling/07_weights.md; last synced as bc70b70e9526.
"""The calls by which a trainer gives a worker new weights, and checks that they arrived."""

import hashlib
from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.model_loader import ShardedStateLoader, get_model_loader

from ascend_ref.controls import refuse
from ascend_ref.controls.sleep import SleepingWorker
from ascend_ref.controls.weights import Named, Skeleton, Weights

Result = TypeVar("Result")


class UpdatingWorker(SleepingWorker):
    session: list[tuple[str, torch.Tensor]] | None = None  # an open update's unwritten tensors
    torn = False  # an update began and did not finish

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        super().load_model(load_dummy_weights=load_dummy_weights)
        self.model_runner: Any = self.runner  # where trainers' worker extensions look for the model
        self.weights = Weights(self.vllm_config, self.get_model(), self.load_weights)
        self.checkpoint = copy(self.model_config)  # what `reload_weights` reads

    def load_weights(self, weights: Named) -> set[str] | None:
        self.need_weights()
        loaded = self.weights.load(weights)
        self.missing = set() if loaded is None else self.missing - loaded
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
        return self.torn or bool(self.missing)

    def compute_weight_checksums(self) -> dict[str, str]:
        self.need_weights()
        pipeline, tensor = get_pp_group().rank_in_group, get_tp_group().rank_in_group
        rank = f"dp{self.parallel_config.data_parallel_index}:pp{pipeline}:pcp0:tp{tensor}:"
        return {
            rank + name: hashlib.sha256(
                weight.detach().cpu().clone().flatten().view(torch.uint8).numpy().data
            ).hexdigest()
            for name, weight in self.parameters.items()
        }

    @torch.no_grad()
    def reset_weights(self) -> None:
        self.need_weights()
        for weight in self.parameters.values():
            self.hardware.overwrite(weight, torch.zeros(weight.shape, dtype=weight.dtype))
        self.missing = set(self.parameters)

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
