# Exported from notebooks/engine/04_layers.md; last synced as 6069a432fb80.
"""Matrix products and embeddings on weights that the device has packed."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from ascend_ref import ops
from ascend_ref.device.base import Device


class PackedMethod(UnquantizedLinearMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.linear(x, layer.weight, bias)

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        return ops.embedding(ids, layer.weight)


def pack_weights(model: nn.Module, device: Device) -> None:
    """Move every float layer of a loaded model onto our operators. Tied layers stay tied."""
    sharing: dict[int, list[Any]] = {}
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        plain = type(method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
        if plain and not (own := module.get_parameter("weight")).is_meta:  # an unused head has none
            sharing.setdefault(own.data_ptr(), []).append(module)

    for layers in sharing.values():
        tables = [
            isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead)
            for layer in layers
        ]
        weight = layers[0].weight
        if not all(tables):
            packed = device.pack(weight.data, also_table=any(tables))
            weight = nn.Parameter(packed, requires_grad=False)
        for layer in layers:
            layer.weight, layer.quant_method = weight, PackedMethod()
