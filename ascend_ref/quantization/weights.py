# Exported from notebooks/features/07_quantization.md; last synced as 96e77b1b8fae.
"""One plain form for a quantized weight, whichever file it came from."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

Inputs = Literal["half", "dynamic", "static"]  # how a layer's activations are rounded


@dataclass(frozen=True)
class Weight:
    """Stands for `(values - zeros) * scales`, with N outputs and K inputs. It lives on the CPU."""

    values: Tensor  # int8 [N, K], whatever the bits
    scales: Tensor  # float32 [N, groups]
    zeros: Tensor  # float32 [N, groups]
    bits: int = 8
    group: int = 0  # inputs that share a scale; 0 for all of them
    order: Tensor | None = None  # the input that each column multiplies, if they were shuffled
    inputs: Inputs = "half"
    input_scale: float = 1.0  # these two are for static inputs
    input_zero: float = 0.0
    bias: Tensor | None = None  # [N]
    table: bool = False  # whether its rows are also looked up, as embeddings

    @property
    def name(self) -> str:
        if self.bits == 16:
            return "float"
        return f"W{self.bits}A16" if self.inputs == "half" else f"W{self.bits}A8 {self.inputs}"

    def restored(self) -> Tensor:
        """The real numbers, with the columns in the order in which they are stored."""
        groups = torch.arange(self.values.shape[1]) // (self.group or self.values.shape[1])
        return (self.values - self.zeros[:, groups]) * self.scales[:, groups]

    def rows(self, index: slice | Tensor) -> Self:
        return replace(self, **{name: tensor[index] for name, tensor in self.by_row().items()})

    def by_row(self) -> dict[str, Any]:
        """The tensors that have an entry for each output."""
        names = ("values", "scales", "zeros", "bias")
        return {name: tensor for name in names if (tensor := getattr(self, name)) is not None}


def round_to_nearest(matrix: Tensor, dtype: torch.dtype, bits: int = 8, group: int = 0) -> Weight:
    """Quantize symmetrically, with scales that `dtype` holds exactly."""
    depth, largest = matrix.shape[1], 2 ** (bits - 1) - 1
    group = group if group < depth else 0
    size = group or depth
    groups = pad(matrix.float(), (0, -depth % size)).reshape(len(matrix), -1, size)
    scales = (groups.abs().amax(2) / largest).to(dtype).float()
    scales = scales.where(scales > 0, 1.0)
    values = (groups / scales[:, :, None]).round_().clamp_(-largest - 1, largest).to(torch.int8)
    return Weight(values.flatten(1)[:, :depth], scales, torch.zeros_like(scales), bits, group)
