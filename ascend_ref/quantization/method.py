# Exported from notebooks/features/07_checkpoints.md; last synced as 0ff91d2b0d5a.
"""What vLLM calls a quantization method: it collects a layer's tensors, then multiplies."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.utils import set_weight_attrs

from ascend_ref.quantization.schemes import Product
from ascend_ref.quantization.stored import FLOATS, Stored
from ascend_ref.quantization.weights import Weight

if TYPE_CHECKING:
    from ascend_ref.quantization.base import Format


class QuantizedMethod(LinearMethodBase):
    def __init__(self, format: "Format") -> None:
        self.format = format
        self.shards: dict[object, dict[str, Tensor]] = defaultdict(dict)

    def create_weights(self, layer: Any, *sizes: Any, **extras: Any) -> None:
        if layer.tp_size > 1:
            raise ValueError("ascend_ref cannot split a quantized layer between cards")
        for suffix, output_dim in self.format.tensors.items():
            inbox = nn.Parameter(torch.empty(0), requires_grad=False)
            loader = partial(self.collect, suffix)
            set_weight_attrs(inbox, {"weight_loader": loader, "output_dim": output_dim})
            layer.register_parameter(suffix, inbox)

    def collect(self, suffix: str, inbox: Tensor, tensor: Tensor, shard: object = None) -> None:
        self.shards[shard][suffix] = tensor

    def stored(self, layer: Any) -> list[Stored]:
        parent, dot, leaf = layer.prefix.rpartition(".")
        if (ids := getattr(layer, "shard_ids", ())) and None not in self.shards:
            leaves = cycle(self.format.packed_modules_mapping.get(leaf, [leaf]))
            shards = list(zip(ids, leaves, layer.output_partition_sizes, strict=False))
        else:
            shards = [(None, leaf, getattr(layer, "org_vocab_size", layer.output_size))]
        return [
            Stored(parent + dot + name, size, layer.input_size, layer.params_dtype, self.shards[id])
            for id, name, size in shards
        ]

    def process_weights_after_loading(self, layer: Any) -> None:
        stored, device = self.stored(layer), layer.weight.device
        weights = [self.format.read(shard) for shard in stored]
        names = [weight.name if weight else "float" for weight in weights]
        for shard, name in zip(stored, names, strict=True):
            if name != names[0]:
                problem = f"is {name}, but is fused with {stored[0].name}, which is {names[0]}"
                raise shard.error("weight", f"{problem}: quantize them alike")
        if parts := [weight for weight in weights if weight]:
            self.install(layer, parts, device)
        else:
            matrix = torch.cat([shard.matrix(*FLOATS) for shard in stored])
            layer.weight = nn.Parameter(matrix.to(device, layer.params_dtype), requires_grad=False)
            layer.quant_method = UnquantizedLinearMethod()
        for suffix in self.format.tensors.keys() - {"weight"}:  # LoRA asks `weight` for its device
            delattr(layer, suffix)
        self.shards.clear()

    def install(self, layer: Any, parts: list[Weight], device: torch.device) -> None:
        self.product = Product(with_bias(parts, layer), layer.params_dtype, device)
        layer.integers = nn.ParameterList(  # so that whoever weighs the model counts them
            nn.Parameter(piece.values, requires_grad=False) for piece in self.product.pieces
        )

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """The bias is inside the product already, in the form that its operator wants."""
        return self.product(x)


def with_bias(parts: list[Weight], layer: Any) -> list[Weight]:
    """Give each part its share of the layer's bias, unless its format has supplied one."""
    if layer.bias is None or getattr(layer, "skip_bias_add", False):
        return parts
    sizes = [len(part.values) for part in parts]
    shares = layer.bias.data.cpu()[: sum(sizes)].split(sizes)
    return [
        replace(part, bias=share) if part.bias is None else part
        for part, share in zip(parts, shares, strict=True)
    ]
