# Exported from notebooks/devices/07_selfcheck.md; last synced as 75b0e40c9bff.
"""Run one small program on two sides, with the same inputs, and measure how far they differ."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ascend_ref import ops

TOLERANCE = 0.02  # bfloat16 rounds by up to 0.4%, and a kernel rounds several times


class Row(NamedTuple):
    """One line of the report."""

    name: str
    passed: bool
    detail: str


@dataclass
class Side:
    """Where a program's tensors live, and which implementation of each operator it gets."""

    device: str
    dtype: torch.dtype
    formulas: bool = False
    called: set[str] = field(default_factory=set)
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def __call__(self, operator: ops.Operator[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.called.add(operator.name)
        return (operator.formula if self.formulas else operator)(*args, **kwargs)

    def tensor(self, values: object, dtype: torch.dtype | None = None) -> Tensor:
        return torch.as_tensor(values).to(dtype or self.dtype).to(self.device)

    def normal(self, *shape: int, scale: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        return self.tensor(torch.randn(shape, generator=self.generator) * scale, dtype)

    def between(self, low: float, high: float, *shape: int, dtype: Any = None) -> Tensor:
        values = low + (high - low) * torch.rand(shape, generator=self.generator)
        return self.tensor(
            values if (dtype or self.dtype).is_floating_point else values.floor(), dtype
        )


Program = Callable[[Side], Tensor | Sequence[Tensor]]


def distance(actual: Tensor, expected: Tensor) -> float:
    """The largest error, as a share of the value's own size plus the tensor's typical size."""
    actual, expected = actual.cpu(), expected.cpu()
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise ValueError(
            f"got {actual.dtype} {list(actual.shape)}, "
            f"expected {expected.dtype} {list(expected.shape)}"
        )
    if expected.dtype == torch.int8:  # a value half way between two steps may take either
        gap = (actual.int() - expected.int()).abs()
        return float(gap.float().mean()) if gap.max() <= 1 else torch.inf
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else torch.inf
    actual, expected = actual.double(), expected.double()
    typical = expected[expected.isfinite()].square().mean().sqrt()
    errors = (actual - expected).abs() / (expected.abs() + typical)
    return float(errors.nan_to_num(torch.inf, torch.inf).where(actual != expected, 0).max())


def first_line(error: Exception) -> str:
    """An error for a table. A card's first line names the kernel and CANN's status code."""
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:300]}"


@torch.inference_mode()
def compare(name: str, program: Program, device: str, called: set[str]) -> Row:
    """Judge a card by the host, and the host by the plain formulas, in both half precisions."""
    worst = 0.0
    for dtype in (torch.bfloat16, torch.float16):
        try:
            actual = program(Side(device, dtype, called=called))
            expected = program(Side("cpu", dtype, formulas=device == "cpu"))
            if isinstance(actual, Tensor) and isinstance(expected, Tensor):
                actual, expected = [actual], [expected]
            worst = max(worst, *(distance(a, b) for a, b in zip(actual, expected, strict=True)))
        except Exception as error:  # whatever it is, it belongs in the report
            return Row(name, False, f"in {dtype}, {first_line(error)}")
    return Row(name, worst <= TOLERANCE, f"error {worst:.1e}")
