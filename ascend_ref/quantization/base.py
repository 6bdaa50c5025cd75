# Exported from notebooks/features/08_checkpoints.md; last synced as 6a9860bb9cd7.
"""What every format shares: its answers to vLLM, and the refusal of what we cannot read."""

from abc import abstractmethod
from typing import Any, ClassVar, Self

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper

from ascend_ref.quantization.experts import QuantizedExperts
from ascend_ref.quantization.method import QuantizedMethod
from ascend_ref.quantization.stored import Stored
from ascend_ref.quantization.weights import Weight

SUPPORTED = """\
- msModelSlim: W8A8, W8A8_DYNAMIC, W8A8_MIX, W8A16, W4A8_DYNAMIC, and the C8 KV cache
- compressed-tensors: 8-bit and 4-bit integer weights (W8A8, W8A16, W4A16), and FP8
- AWQ (4 bits, GEMM), GPTQ (4 or 8 bits) and FP8
- a float checkpoint, with --quantization w8a8_dynamic, w8a16 or w4a16"""


def unsupported(what: str) -> ValueError:
    return ValueError(f"ascend_ref cannot load {what}. It supports:\n{SUPPORTED}")


class Format(QuantizationConfig):
    names: ClassVar[tuple[str, ...]]  # for --quantization, and as config.json's `quant_method`
    tensors: ClassVar[dict[str, int | None]]  # a layer's, each with the dimension of its outputs

    def __init__(self, settings: dict[str, Any] | None = None) -> None:
        """`settings` is config.json's `quantization_config`."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.settings = settings or {}
        if settings:
            self.configure(settings)

    def configure(self, settings: dict[str, Any]) -> None:
        """Refuse at start whatever `read` could not handle."""

    @abstractmethod
    def read(self, stored: Stored) -> Weight | None:
        """None if the layer was left in float."""

    def quantizes_head(self, name: str) -> bool:
        return False

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            return QuantizedExperts(self, layer.moe_config)
        head = isinstance(layer, ParallelLMHead) and self.quantizes_head(prefix)
        return QuantizedMethod(self) if head or isinstance(layer, LinearBase) else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> Any:
        method = hf_quant_cfg["quant_method"]
        if method and not any(method in format.names for format in Format.__subclasses__()):
            raise unsupported(f"a checkpoint quantized with {method}")
        aliased = len(cls.names) > 1 and method in cls.names and user_quant in cls.names
        return cls.names[0] if aliased else None

    def get_name(self) -> Any:
        return self.names[0]

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @staticmethod
    def get_checkpoint_weight_mapper() -> WeightsMapper:
        return WeightsMapper()  # vLLM's own would drop `g_idx`, the activation order
