# Exported from notebooks/engine/02_plugin.md; last synced as 7f914be46739.
"""What vLLM asks about the hardware before it builds an engine."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from vllm.logger import init_logger
from vllm.platforms import Platform, PlatformEnum

from ascend_ref.device.current import current_device

if TYPE_CHECKING:  # vLLM loads this module while its own are still half imported
    from vllm.config import VllmConfig
    from vllm.config.compilation import CUDAGraphCaptureDefaults
    from vllm.config.kernel import IrOpPriorityConfig
    from vllm.inputs import EngineInput
    from vllm.pooling_params import PoolingParams
    from vllm.sampling_params import SamplingParams

logger = init_logger("vllm.ascend_ref")
device = current_device()


class AscendPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = device.type
    dispatch_key = device.dispatch_key
    dist_backend = device.collectives
    device_control_env_var = "ASCEND_RT_VISIBLE_DEVICES"
    ray_device_key = "NPU"
    ray_noset_device_env_vars = ["RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES"]  # noqa: RUF012
    simple_compile_backend = "eager"
    config: VllmConfig  # of this process's engine, since a request arrives without it

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return list(device.dtypes)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return device.label

    @classmethod
    def set_device(cls, target: torch.device) -> None:
        device.activate(target.index or 0)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.manual_seed(seed)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return device.pins_memory

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's compiled kernels are CUDA's. We need none of them."""

    @classmethod
    def import_ir_kernels(cls) -> None:
        import_module("ascend_ref.layers.fused")

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: VllmConfig) -> IrOpPriorityConfig:
        from vllm.config.kernel import IrOpPriorityConfig

        fused = ("rms_norm", "fused_add_rms_norm", "rotary_embedding")
        return IrOpPriorityConfig.with_default(
            ["native"], **{name: ["ascend", "native"] for name in fused}
        )

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if attn_selector_config.attn_type == "encoder_only":
            return "ascend_ref.layers.encoder.EncoderBackend"
        return "ascend_ref.layers.attention.AscendAttentionBackend"

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    def get_cudagraph_capture_defaults(self, vllm_config: VllmConfig) -> CUDAGraphCaptureDefaults:
        from vllm.config.compilation import CUDAGraphCaptureDefaults

        most = device.graph_tokens
        return CUDAGraphCaptureDefaults(
            max_prefill_tokens=most, max_decode_requests=most, max_decode_tokens=most
        )

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "ascend_ref.parallel.dispatch.Communicator"

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from vllm import envs

        if (
            envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING
            and parser
            and parser.get_default("middleware") == []
        ):
            parser.set_defaults(middleware=["ascend_ref.controls.statuses.BadAdapterIs400"])

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from ascend_ref import options
        from ascend_ref.quantization.loading import choose_format

        options.set_defaults(vllm_config)
        if vllm_config.model_config is not None:
            choose_format(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        from ascend_ref import options

        if vllm_config.model_config is not None:
            options.check_engine(vllm_config, device.dtypes)
            cls.config = vllm_config
            logger.info_once("ascend_ref runs on %s", device.label)

    @classmethod
    def validate_request(
        cls, processed_inputs: EngineInput, params: SamplingParams | PoolingParams
    ) -> None:
        from ascend_ref import admission

        admission.check_request(params)
        admission.check_pairing(cls.config, params, bool(processed_inputs.get("cache_salt")))
