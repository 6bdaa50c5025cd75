# Exported from notebooks/devices/04_emulator.md; last synced as 72af1b5ceafd.
"""The numbers that the placeholder kernels leave out, computed on CPU views of the same memory."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from ascend_ref import ops
from ascend_ref.emulator.errors import EmulatorError
from ascend_ref.host.discard import discard

Function = Callable[..., Any]
PRODUCTS = {f"{name}.default" for name in ("matmul", "mm", "addmm", "bmm", "baddbmm")}


def tensors(value: object) -> Iterator[torch.Tensor]:
    """Every tensor in an operator's arguments or results."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors(item)


def on_host(value: Any) -> Any:
    """`value` with each npu tensor replaced by a CPU tensor at the same address.

    Like a captured kernel, the view knows an address and does not keep the memory alive.
    """
    if isinstance(value, torch.Tensor):
        if value.is_cpu:
            return value
        if not value.numel():
            return torch.empty(value.shape, dtype=value.dtype, device="cpu")
        span = 1 + sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
        memory = (ctypes.c_char * (span * value.itemsize)).from_address(value.data_ptr())
        return torch.frombuffer(memory, dtype=value.dtype).as_strided(value.shape, value.stride())
    if isinstance(value, list | tuple):
        return [on_host(item) for item in value]
    if isinstance(value, dict):
        return {name: on_host(item) for name, item in value.items() if name != "pin_memory"}
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return None if isinstance(value, torch.Generator) else value


def clear(tensor: torch.Tensor) -> None:
    """Zero a view of the card's memory, leaving whole pages untouched until they are used."""
    if tensor.nbytes < 1 << 20 or not tensor.is_contiguous():
        tensor.zero_()
    else:
        discard(tensor.data_ptr(), tensor.nbytes)


def with_seed(function: Function, seed: int) -> Function:
    """Give `function` random numbers of its own, which move on with each replay."""
    state = torch.Generator("cpu").manual_seed(seed).get_state()

    def seeded(*args: Any, **kwargs: Any) -> Any:
        nonlocal state
        with torch.random.fork_rng(devices=[], device_type="npu"):
            torch.set_rng_state(state)
            result = function(*args, **kwargs)
            state = torch.get_rng_state()
        return result

    return seeded


def check(operator: ops.Operator[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
    """Hold a call to the card's rules. Those about values apply only to CPU tensors."""
    try:
        with ops.card_rules():
            operator.contract(*args, **kwargs)
    except ops.ContractError as error:
        raise ops.ContractError(f"{operator.name}: {error}") from None


def checked(operator: ops.Operator[..., Any], *args: Any, **kwargs: Any) -> Any:
    check(operator, args, kwargs)
    return operator.host(*args, **kwargs)


def product(overload: Function, *args: torch.Tensor, **kwargs: Any) -> Any:
    """A matrix product. On many CPUs, torch's own is dozens of times slower in half precision."""
    *bias, x, other = args
    if x.dtype not in (torch.bfloat16, torch.float16) or any(t.dtype != x.dtype for t in args):
        return overload(*args, **kwargs)
    is_linear = other.ndim == 2 and other.t().is_contiguous()
    if is_linear and not kwargs and x.numel() <= 4 * len(other):
        with suppress(ops.ContractError):  # a bias that broadcasts, say
            return checked(ops.linear, x, other.t(), *bias)
    return overload(*(tensor.float() for tensor in args), **kwargs).to(x.dtype)


def our_operator(overload: torch._ops.OpOverload) -> ops.Operator[..., Any] | None:
    is_huawei = overload.namespace == "npu"
    return ops.OPERATORS.get(overload.__name__.removesuffix(".default")) if is_huawei else None


def host_function(overload: torch._ops.OpOverload) -> Function:
    """What computes `overload` on CPU tensors."""
    if overload.__name__ in PRODUCTS:
        return partial(product, overload)
    if overload.namespace == "aten":
        return overload
    if overload.overloadpacket.__name__ in ("npu_format_cast", "_npu_format_cast"):
        # NZ is only a label here. The values stay in row order, where every view expects them.
        return lambda tensor, *_, **__: tensor
    if operator := our_operator(overload):
        return partial(checked, operator)
    raise EmulatorError(f"The emulator has no host implementation of torch.ops.{overload}.")


def store(name: str, computed: object, outputs: list[torch.Tensor]) -> None:
    """Fill the outputs that the real adapter allocated, which must be what the host expects."""
    results = list(tensors(computed))
    if results and results[0].dtype == torch.float64:  # a card may answer in float32, and warn
        results[0] = results[0].to(outputs[0].dtype)
    if "npu_" not in name:  # torch's extra results, such as saved statistics, vary by device
        pairs = list(zip(results, outputs, strict=True))
        pairs[1:] = [(r.to(o.dtype), o) for r, o in pairs[1:] if r.shape == o.shape]
        results, outputs = [r for r, _ in pairs], [o for _, o in pairs]
    real, host = ([(list(t.shape), t.dtype) for t in side] for side in (outputs, results))
    if real != host:
        raise EmulatorError(f"torch_npu's {name} returns {real}, where the host returns {host}.")
    for result, output in zip(results, outputs, strict=True):
        if result.data_ptr() != output.data_ptr():
            output.copy_(result)
