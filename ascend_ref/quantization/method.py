# Exported from notebooks/features/10_loading.md; last synced as 01505a0c8172.
"""What vLLM calls a quantization method: it collects a layer's tensors, then multiplies."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.utils import set_weight_attrs

from ascend_ref.parallel.shares import joined, output_parts
from ascend_ref.quantization.schemes import Product
from ascend_ref.quantization.shards import cut
from ascend_ref.quantization.stored import Reader, Stored
from ascend_ref.quantization.weights import Weight

FUSED = {"gate_up_proj": ["gate_proj", "up_proj"]}  # which not every model cares to mention


class QuantizedMethod(LinearMethodBase):
    def __init__(self, format: Reader) -> None:
        self.format = format
        self.shards: dict[object, dict[str, Tensor]] = defaultdict(dict)

    def create_weights(self, layer: Any, *sizes: Any, **extras: Any) -> None:
        for suffix, output_dim in self.format.tensors.items():
            inbox = nn.Parameter(torch.empty(0), requires_grad=False)
            loader = partial(self.collect, suffix)
            set_weight_attrs(inbox, {"weight_loader": loader, "output_dim": output_dim})
            layer.register_parameter(suffix, inbox)

    def collect(self, suffix: str, inbox: Tensor, tensor: Tensor, shard: object = None) -> None:
        self.shards[shard][suffix] = tensor

    def stored(self, layer: Any) -> list[tuple[Stored, Tensor]]:
        """Each shard, with the outputs of it that this rank holds."""
        parent, dot, leaf = layer.prefix.rpartition(".")
        parts = output_parts(layer)
        if (ids := getattr(layer, "shard_ids", ())) and None not in self.shards:
            leaves = cycle((FUSED | self.format.packed_modules_mapping).get(leaf, [leaf]))
            shards = list(zip(ids, leaves, parts, strict=False))
        else:
            shards = [(None, leaf, joined(parts))]
        inputs, dtype = layer.input_size, layer.params_dtype
        return [
            (Stored(parent + dot + name, outputs, inputs, dtype, self.shards[id]), own)
            for id, name, (outputs, own) in shards
        ]

    def process_weights_after_loading(self, layer: Any) -> None:
        (stored, owned), device = zip(*self.stored(layer), strict=True), layer.weight.device
        weights = [self.format.read(shard) for shard in stored]
        names = [weight.name if weight else "float" for weight in weights]
        for shard, name in zip(stored, names, strict=True):
            if name != names[0]:
                problem = f"is {name}, but is fused with {stored[0].name}, which is {names[0]}"
                raise shard.error("weight", f"{problem}: quantize them alike")
        parts = [
            cut(weight or shard.floats(), own, layer)
            for weight, shard, own in zip(weights, stored, owned, strict=True)
        ]
        if weights[0]:
            self.install(layer, parts, device)
        else:
            matrix = torch.cat([part.values for part in parts])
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
    if isinstance(layer, RowParallelLinear) and layer.tp_rank:  # the ranks' results are added up
        return [replace(part, bias=None) for part in parts]
    if layer.bias is None or getattr(layer, "skip_bias_add", False):
        return parts
    sizes = [len(part.values) for part in parts]
    shares = layer.bias.data.cpu().split(sizes)
    return [
        replace(part, bias=share) if part.bias is None else part
        for part, share in zip(parts, shares, strict=True)
    ]
