# Exported from notebooks/features/07_checkpoints.md; last synced as d29f1c60c59f.
"""Quantize an ordinary checkpoint while it loads."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from ascend_ref import ops
from ascend_ref.quantization.base import Format
from ascend_ref.quantization.method import QuantizedMethod
from ascend_ref.quantization.schemes import MOST_OUTPUTS, place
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


class TiedTable(QuantizedMethod):
    """Serves the head, and looks embeddings up in the head's own integers."""

    def install(self, layer: Any, parts: list[Weight], device: torch.device) -> None:
        super().install(layer, parts, device)
        self.scales = place(parts[0].scales, layer.params_dtype, device)

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        flat, (first, *others) = ids.flatten(), self.product.pieces
        values = ops.columns(flat.clamp(max=MOST_OUTPUTS - 1) if others else flat, first.values)
        for number, piece in enumerate(others, 1):
            local = flat - number * MOST_OUTPUTS
            found = ops.columns(local.clamp(0, piece.values.shape[1] - 1), piece.values)
            values = torch.where(local[:, None] >= 0, found, values)
        scales = self.scales.index_select(0, flat)
        return (values.to(scales.dtype) * scales).view(*ids.shape, -1)


def quantize_head(model: nn.Module, format: AtLoad) -> None:
    tables = [layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)]
    for head in [table for table in tables if isinstance(table, ParallelLMHead)]:
        floats, method = head.get_parameter("weight"), TiedTable(format)
        method.install(head, [round_to_nearest(floats.data.cpu(), floats.dtype)], floats.device)
        for table in tables:
            if table.weight is floats:
                table.weight = nn.Parameter(floats.new_empty(0), requires_grad=False)
                table.quant_method = method
