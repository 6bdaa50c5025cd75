# Exported from notebooks/features/12_rounding.md; last synced as b68c70d00213.
"""Quantize an ordinary checkpoint while it loads."""

from dataclasses import replace
from functools import reduce
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import GateLinear
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from ascend_ref import ops
from ascend_ref.quantization.base import Format
from ascend_ref.quantization.method import QuantizedMethod
from ascend_ref.quantization.schemes import MOST_OUTPUTS, place
from ascend_ref.quantization.stored import FLOATS, Stored
from ascend_ref.quantization.weights import Inputs, Weight, round_to_nearest


class AtLoad(Format):
    tensors: ClassVar[dict[str, int | None]] = {"weight": 0}
    names = ("w8a16",)

    def read(self, stored: Stored) -> Weight:
        return round_to_nearest(stored.matrix(*FLOATS), stored.dtype)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, GateLinear):
            return UnquantizedLinearMethod()
        return super().get_quant_method(layer, prefix)


class AtLoadW8A8(AtLoad):
    names = ("w8a8_dynamic",)

    def read(self, stored: Stored) -> Weight:
        return replace(super().read(stored), inputs="dynamic")


class AtLoadW4A16(AtLoad):
    names = ("w4a16",)

    def read(self, stored: Stored) -> Weight:
        return round_to_nearest(stored.matrix(*FLOATS), stored.dtype, bits=4, group=32)


MIXED = 64  # channels that are rotated together


def hadamard() -> Tensor:
    """A symmetric rotation, and so its own inverse. Each entry is 1/8 or -1/8, exact in half."""
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return reduce(torch.kron, [pair] * 6) / 8


class TiedTable(QuantizedMethod):
    """Serves the head, and looks embeddings up in the head's own integers."""

    rotation: Tensor | None = None

    def round(self, head: Any, floats: Tensor) -> None:
        matrix, dtype, device = floats.cpu(), floats.dtype, floats.device
        if isinstance(self.format, AtLoadW8A8) and matrix.shape[1] % MIXED == 0:
            matrix = (matrix.float().view(-1, MIXED) @ hadamard()).view(matrix.shape)
            self.rotation = ops.npu_format_cast(place(hadamard(), dtype, device), ops.NZ)
        inputs: Inputs = "half" if self.rotation is None else "dynamic"
        weight = replace(round_to_nearest(matrix, dtype), inputs=inputs, table=True)
        self.install(head, [weight], device)
        self.scales = place(weight.scales, dtype, device)

    def rotate(self, x: Tensor) -> Tensor:
        if self.rotation is None:
            return x
        return ops.linear(x.reshape(-1, MIXED), self.rotation).view(x.shape)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.product(self.rotate(x))

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        flat, (first, *others) = ids.flatten(), self.product.pieces
        values = ops.columns(flat.clamp(max=MOST_OUTPUTS - 1) if others else flat, first.values)
        for number, piece in enumerate(others, 1):
            local = flat - number * MOST_OUTPUTS
            found = ops.columns(local.clamp(0, piece.values.shape[1] - 1), piece.values)
            values = torch.where(local[:, None] >= 0, found, values)
        scales = self.scales.index_select(0, flat)
        return self.rotate(values.to(scales.dtype) * scales).view(*ids.shape, -1)


def quantize_head(model: nn.Module, format: AtLoad) -> None:
    tables = [layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)]
    for head in [table for table in tables if isinstance(table, ParallelLMHead)]:
        floats, method = head.get_parameter("weight"), TiedTable(format)
        method.round(head, floats.data)
        for table in tables:
            if table.weight is floats:
                table.weight = nn.Parameter(floats.new_empty(0), requires_grad=False)
                table.quant_method = method
