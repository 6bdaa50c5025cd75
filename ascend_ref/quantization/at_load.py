# Exported from notebooks/features/07_checkpoints.md; last synced as 482efef10c6a.
"""Quantize an ordinary checkpoint while it loads."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from ascend_ref.quantization.base import Format
from ascend_ref.quantization.method import QuantizedMethod
from ascend_ref.quantization.schemes import place
from ascend_ref.quantization.stored import FLOATS, Stored
from ascend_ref.quantization.weights import Weight, round_to_nearest


class AtLoad(Format):
    tensors: ClassVar[dict[str, int | None]] = {"weight": 0}
    names = ("w8a16",)

    def read(self, stored: Stored) -> Weight:
        return round_to_nearest(stored.matrix(*FLOATS), stored.dtype)


class AtLoadW8A8(AtLoad):
    names = ("w8a8_dynamic",)

    def read(self, stored: Stored) -> Weight:
        return replace(super().read(stored), inputs="dynamic")


class AtLoadW4A16(AtLoad):
    names = ("w4a16",)

    def read(self, stored: Stored) -> Weight:
        return round_to_nearest(stored.matrix(*FLOATS), stored.dtype, bits=4, group=32)


class Int8Table(QuantizedMethod):
    def install(self, layer: Any, parts: list[Weight], device: torch.device) -> None:
        (weight,) = parts
        layer.integers = nn.Parameter(place(weight.values, torch.int8, device), requires_grad=False)
        self.scales = place(weight.scales, layer.params_dtype, device)

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        values, scales = (t.index_select(0, ids.flatten()) for t in (layer.integers, self.scales))
        return (values.to(scales.dtype) * scales).view(*ids.shape, -1)


def quantize_head(model: nn.Module, format: AtLoad) -> None:
    tables = [layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)]
    for head in [table for table in tables if isinstance(table, ParallelLMHead)]:
        floats = head.get_parameter("weight")
        weight = round_to_nearest(floats.data.cpu(), floats.dtype)
        for table in tables:
            if table.weight is floats:
                table.weight = nn.Parameter(floats.new_empty(0), requires_grad=False)
                method = (QuantizedMethod if table is head else Int8Table)(format)
                method.install(table, [weight], floats.device)
                table.quant_method = method
