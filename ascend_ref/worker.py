# Exported from notebooks/engine/08_worker.md; last synced as 53eb392c6609.
"""The object that vLLM's executor talks to. It owns a device, a model and a runner."""

import gc
from typing import cast

import torch
from torch import nn
from vllm.config import CompilationMode, get_layers_from_vllm_config, set_current_vllm_config
from vllm.config.lora import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.attention import Attention
from vllm.tasks import SupportedTask
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from ascend_ref.device.current import current_device
from ascend_ref.layers.attention import PagedAttention
from ascend_ref.layers.linear import pack_weights
from ascend_ref.lora.files import Reader
from ascend_ref.lora.library import Library
from ascend_ref.models import images, latent, pooling, windows  # noqa: F401  # `latent` registers
from ascend_ref.parallel import lockstep, pipeline, ranks
from ascend_ref.quantization.loading import load_model
from ascend_ref.runner import kv_cache
from ascend_ref.runner.forward import Forward
from ascend_ref.runner.runner import Runner
from ascend_ref.runner.step import Step
from ascend_ref.speculation.methods import load_drafter
from ascend_ref.speculation.speculator import Speculator


class Worker(WorkerBase):
    def init_device(self) -> None:
        self.hardware = current_device()
        self.device = ranks.join(
            self.parallel_config,
            self.hardware,
            self.rank,
            self.local_rank,
            self.distributed_init_method,
        )
        set_random_seed(self.model_config.seed)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        config = self.vllm_config
        config.compilation_config.mode = CompilationMode.NONE  # we do the splitting ourselves
        freeze_gc_heap()
        with set_current_vllm_config(config):
            model = load_model(config)
            drafter = self.drafter = load_drafter(config, self.hardware, model)
            self.models = nn.ModuleList([model, *(drafter.models if drafter else ())])
            pack_weights(self.models, self.hardware)
            kind = pooling.PoolingRunner if config.model_config.runner_type == "pooling" else Runner
            kind, forward = pipeline.stage_of(kind), lockstep.forward_for(config)
            self.runner = kind(config, self.hardware, model, self.attention, forward)
            self.runner.sides += images.sides(self.runner) + pipeline.sides(self.runner)
        self.speculator = drafter and Speculator(config, self.runner, drafter)
        router = self.runner.router
        reader = Reader(model, router.sites, config.lora_config or LoRAConfig())
        self.library = Library(reader, router.serving)

    def get_model(self) -> nn.Module:
        return cast(nn.Module, self.runner.model)

    def get_supported_tasks(self) -> tuple[SupportedTask, ...]:
        return self.runner.tasks

    @property
    def layers(self) -> dict[str, Attention]:
        own = get_layers_from_vllm_config(self.vllm_config, Attention)
        return {**own, **(self.drafter.layers if self.drafter else {})}

    @property
    def attention(self) -> list[PagedAttention]:
        return [cast(PagedAttention, layer.impl) for layer in self.layers.values()]

    @property
    def forwards(self) -> list[Forward]:
        return [self.runner.forward, *(self.drafter.forwards if self.drafter else ())]

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        wishes = {
            n: layer.get_kv_cache_config(self.vllm_config) for n, layer in self.layers.items()
        }
        late_reader = bool(self.drafter and self.drafter.models)
        return windows.wishes({name: wish for name, wish in wishes.items() if wish}, late_reader)

    @torch.inference_mode()
    def determine_available_memory(self) -> int:
        router = self.runner.router
        reserved = sum(side.reserve() for side in self.runner.sides)
        with router.applying(router.banks[-1] if router.banks else None):
            return kv_cache.cache_bytes(self.vllm_config, self.forwards, self.attention, reserved)

    def update_max_model_len(self, max_model_len: int) -> None:
        """With `--max-model-len auto`, vLLM shortens the limit to what the cache can hold."""
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        groups, layers = kv_cache_config.kv_cache_groups, self.layers
        names = [group.layer_names for group in groups]
        self.runner.requests.splits = [g.block_size // self.cache_config.block_size for g in groups]
        self.runner.forward.regroup(names)
        paged = [[cast(PagedAttention, layers[name].impl) for name in group] for group in names]
        kv_cache.allocate(paged, kv_cache_config.num_blocks, self.vllm_config, self.hardware)

    @torch.inference_mode()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        for bank in [*reversed(self.runner.router.banks), None]:
            with self.runner.router.applying(bank):
                self.runner.forward.capture(variant=bank)
        if self.drafter:
            self.drafter.capture()
        return CompilationTimes(0.0, 0.0)

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        """None tells the engine to call `sample_tokens` next."""
        self.library.follow(scheduler_output)
        if self.speculator:
            self.speculator.follow(scheduler_output)
        return self.runner.launch(scheduler_output)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Step | ModelRunnerOutput:
        step = self.runner.sample(grammar_output)
        if self.speculator:
            self.speculator.propose(step)
        return self.library.report(step)

    def execute_dummy_batch(self) -> None:
        lockstep.idle(self.runner.forward)

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        return self.speculator.drafts() if self.speculator else None

    def synchronize_device(self) -> None:
        self.hardware.mark()()

    def reset_encoder_cache(self) -> None:
        for side in self.runner.sides:
            side.forget()

    def release_late_interaction_query_cache(self, query_keys: list[str]) -> None:
        cast(pooling.PoolingRunner, self.runner).late.release_queries(query_keys)

    def shutdown(self) -> None:
        self.vllm_config.compilation_config.static_forward_context.clear()
        gc.unfreeze()

    def add_lora(self, lora_request: LoRARequest) -> bool:
        self.library.load(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return self.library.loaded.pop(lora_id, None) is not None

    def pin_lora(self, lora_id: int) -> bool:
        self.library.loaded.pin(lora_id)
        return True

    def list_loras(self) -> set[int]:
        return set(self.library.loaded)
