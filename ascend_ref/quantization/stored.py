# Exported from notebooks/features/08_checkpoints.md; last synced as a7ce223b1e05.
"""A layer's tensors as a checkpoint stores them, checked as they are taken."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from ascend_ref.quantization.weights import Weight

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class CheckpointError(ValueError):
    """Raised with the name of a tensor, and what is wrong with it."""

    def __str__(self) -> str:
        return " ".join(self.args)


@dataclass
class Stored:
    name: str  # in the checkpoint, so `q_proj` and not `qkv_proj`
    outputs: int
    inputs: int
    dtype: torch.dtype  # that the model will run in
    tensors: dict[str, Tensor]

    def error(self, suffix: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.name}.{suffix}", problem)

    def take(
        self, suffix: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]
    ) -> Tensor:
        if (tensor := self.tensors.get(suffix)) is None:
            raise self.error(suffix, "is missing")
        if tensor.dtype not in dtypes:
            raise self.error(suffix, f"is {tensor.dtype}, not {dtypes[0]}")
        if tensor.shape not in shapes:
            raise self.error(suffix, f"has shape {list(tensor.shape)}, not {list(shapes[0])}")
        return tensor

    def matrix(self, *dtypes: torch.dtype) -> Tensor:
        return self.take("weight", dtypes, (self.outputs, self.inputs))

    def floats(self) -> Weight:
        """A layer that was left in float, in the form of the others, so that it is cut alike."""
        ones = torch.ones(self.outputs, 1)
        return Weight(self.matrix(*FLOATS), ones, 0 * ones, bits=16)

    def group(self, size: int | None) -> int:
        """A group size as `Weight` has it. Files spell "the whole row" as 0, -1 or null."""
        if size is None or not 0 < size < self.inputs:
            return 0
        if size % 32:
            raise self.error("weight", f"has groups of {size}: a card takes multiples of 32")
        return size

    def groups(self, group: int) -> int:
        return -(-self.inputs // (group or self.inputs))

    def finite(self, suffix: str, *shapes: tuple[int, ...]) -> Tensor:
        tensor = self.take(suffix, (*FLOATS, torch.int8, torch.int32), *shapes).float()
        if not tensor.isfinite().all():
            raise self.error(suffix, "holds NaN or infinity")
        return tensor

    def scalar(self, suffix: str) -> float:
        return self.finite(suffix, (1,), ()).item()

    def grid(self, suffix: str, group: int = 0, rows: int = 1) -> Tensor:
        """Float32 [outputs, groups], from one number for every `rows` by `group` weights."""
        shape = (-(-self.outputs // rows), self.groups(group))
        tensor = self.finite(suffix, shape, *([] if group else [shape[:1], (1,), ()]))
        tensor = tensor.reshape(-1, shape[1]).expand(shape)
        return tensor.repeat_interleave(rows, 0)[: self.outputs]

    def words(self, suffix: str, bits: int, shape: tuple[int, int], dim: int) -> Tensor:
        """The int32 matrix that holds `shape` integers, packed along `dim`."""
        packed = [-(-size * bits // 32) if at == dim else size for at, size in enumerate(shape)]
        return self.take(suffix, (torch.int32,), tuple(packed))


def unpack(words: Tensor, bits: int, dim: int) -> Tensor:
    """The unsigned fields of each word, spread along `dim`, as int8 centred on zero."""
    fields = [
        ((words >> shift & 2**bits - 1) - 2 ** (bits - 1)).to(torch.int8)
        for shift in range(0, 32, bits)
    ]
    return torch.stack(fields, dim + 1).flatten(dim, dim + 1)


class Reader(Protocol):
    """What a layer needs of its format."""

    tensors: ClassVar[dict[str, int | None]]  # a layer's, each with the dimension of its outputs
    packed_modules_mapping: dict[str, list[str]]  # the projections in each fused layer

    def read(self, stored: Stored) -> Weight | None:
        """None if the layer was left in float."""
