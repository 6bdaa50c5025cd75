# Exported from notebooks/operators/01_contracts.md; last synced as 308ec5a077d1.
"""An operator: one name, the card's rules, and three ways to get its numbers."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from ascend_ref.host.launch import RECORDING

P = ParamSpec("P")
R = TypeVar("R")

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
INDICES = (torch.int32, torch.int64)


class ContractError(ValueError):
    """A call that a card would refuse, or that the host does not implement."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise ContractError(rule)


def unimplemented(**arguments: object) -> None:
    """Refuse any of these arguments that is set: a card takes it, but the host cannot."""
    for name, value in arguments.items():
        if value is not None and (isinstance(value, Tensor) or value):
            raise ContractError(f"the host does not implement `{name}`")


def readable(tensor: Tensor) -> bool:
    """Whether a contract may look at the values, and not only at the shape."""
    return tensor.is_cpu and RECORDING.graph is None


def within(indices: Tensor, start: int, stop: int) -> bool:
    """Whether every index lies in `range(start, stop)`, as far as can be known now."""
    if not readable(indices) or not indices.numel():
        return True
    values = indices.numpy()
    return bool(start <= values.min() and values.max() < stop)


OPERATORS: dict[str, "Operator[..., Any]"] = {}
COUNTERS: dict[int, Counter[str]] = {}
CARD_RULES = ContextVar("card_rules", default=False)


class Operator(Generic[P, R]):
    """Checks and computes a call on CPU tensors; hands one on `npu` tensors to the card.

    `contract` has torch_npu's signature and raises `ContractError`. `formula` says in plain torch
    what the result is, `host` computes it quickly on a CPU, and `card` computes it on an NPU.
    """

    def __init__(
        self,
        name: str,
        contract: Callable[P, None],
        formula: Callable[..., R],
        host: Callable[..., R],
        card: Callable[..., R] | None = None,
    ) -> None:
        functools.update_wrapper(self, contract)
        self.name, self.contract, self.formula, self.host = name, contract, formula, host
        if card is not None:
            self.card = card
        OPERATORS[name] = self

    @functools.cached_property
    def card(self) -> Callable[..., R]:
        import torch_npu

        found: Any = functools.reduce(getattr, self.name.split("."), torch_npu)
        return found  # type: ignore[no-any-return]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        for counter in COUNTERS.values():
            counter[self.name] += 1
        first: Any = args[0] if args else next(v for v in kwargs.values() if torch.is_tensor(v))
        if not (first[0] if isinstance(first, list) else first).is_cpu:
            return self.card(*args, **kwargs)
        try:
            self.contract(*args, **kwargs)
        except ContractError as error:
            given = ", ".join(describe(value) for value in args)
            raise ContractError(f"{self.name}({given}): {error}") from None
        return self.host(*args, **kwargs)


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return f"[{', '.join(map(describe, value))}]" if isinstance(value, list) else repr(value)


def operator(
    formula: Callable[..., R], host: Callable[..., R], card: Callable[..., R] | None = None
) -> Callable[[Callable[P, None]], Operator[P, R]]:
    """Make an operator of a contract. Without `card`, that is torch_npu's of the same name."""
    return lambda contract: Operator(contract.__name__, contract, formula, host, card)


@contextmanager
def card_rules() -> Iterator[None]:
    """Switch off the host's one relaxation, float32 attention."""
    token = CARD_RULES.set(True)
    try:
        yield
    finally:
        CARD_RULES.reset(token)


@contextmanager
def count_calls() -> Iterator[Counter[str]]:
    """Count operator calls by name, on any device and thread. A replayed graph makes none."""
    calls: Counter[str] = Counter()
    COUNTERS[id(calls)] = calls
    try:
        yield calls
    finally:
        del COUNTERS[id(calls)]
