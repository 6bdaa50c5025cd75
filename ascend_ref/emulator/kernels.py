# Exported from notebooks/devices/04_emulator.md; last synced as f3664d79f5f3.
"""Stand between torch's dispatcher and each of torch_npu's kernels."""

import warnings
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ascend_ref.emulator import numbers
from ascend_ref.emulator.card import Call, Card
from ascend_ref.emulator.errors import EmulatorError
from ascend_ref.emulator.numbers import on_host, tensors
from ascend_ref.emulator.streams import Download, Upload

# These only allocate or describe memory, and torch_npu does all of that for real.
BOOKKEEPING = {"empty", "empty_like", "empty_strided", "as_strided", "view", "set_", "resize_"}
# Outside inference mode, torch_npu takes these at autograd's level, before a `Kernel` sees them.
CAUGHT_EARLY = ("one_hot", "scaled_dot_product_attention")
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def is_masked_fill(args: Sequence[Any]) -> bool:
    """torch_npu does `x[mask] = number` without asking where the mask is set."""
    return len(args) > 2 and len(args[1]) == 1 and args[2].numel() == 1


def without_masks(indices: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Turn boolean masks into positions. A card has to as well, and to wait for their number."""
    plain: list[torch.Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        plain += index.nonzero().unbind(1) if index is not None and is_mask else [index]
    return plain


@dataclass
class Step:
    """One launched operator: the addresses it was given, and the way to compute it."""

    name: str
    function: numbers.Function
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[torch.Tensor]
    memory: list[tuple[int, weakref.ref[torch.UntypedStorage]]]  # filled in only for graphs

    def __call__(self) -> None:
        with torch.inference_mode():
            if self.name in ("zeros", "zero_"):
                numbers.clear(self.outputs[0])
            else:
                numbers.store(self.name, self.function(*self.args, **self.kwargs), self.outputs)


class Kernel:
    """The dispatcher's npu kernel for one operator: the real one, followed by the numbers."""

    def __init__(self, card: Card, overload: torch._ops.OpOverload) -> None:
        self.card, self.overload = card, overload
        self.name = overload.overloadpacket.__name__
        self.real = torch.library.get_kernel(overload, "PrivateUse1")

    def __call__(self, keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        local = self.card.local
        outer = local.call
        call = local.call = outer or Call(self.name)
        try:
            if self.name in INDEXING and not is_masked_fill(args):
                args = (args[0], without_masks(args[1]), *args[2:])
            if self.needs_values(args, kwargs):
                return self.read_back(args, kwargs)
            if outer:  # an adapter's inner call, which the outer operator's numbers will cover
                return self.adapter(keys, args, kwargs)
            return self.launch(call, keys, args, kwargs)
        except RuntimeError:
            if call.error:
                raise call.error from None
            raise
        finally:
            local.call = outer

    def adapter(self, keys: torch.DispatchKeySet, args: Sequence[Any], kwargs: Any) -> Any:
        """Call the real kernel. The 2 of `x * 2` left C++ as a number, and goes back a tensor."""
        args = list(args)
        for index, declared in enumerate(self.overload._schema.arguments[: len(args)]):
            if isinstance(args[index], int | float) and isinstance(declared.type, torch.TensorType):
                dtype = torch.result_type(next(tensors(args)), args[index])
                args[index] = torch.tensor(args[index], device="cpu").to(dtype)
        return self.real.call_boxed(keys, *args, **kwargs)

    def needs_values(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the result, or its shape, has to come back from the card."""
        if self.name == "index":  # its masks are gone by now
            return False
        if self.name == "repeat_interleave":
            return self.overload._overloadname != "self_int" and "output_size" not in kwargs
        if self.name == "one_hot":
            return len(args) < 2 or bool(args[1] < 0)
        tags = self.overload.tags
        return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags

    def read_back(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A placeholder kernel cannot tell its adapter a value, so the adapter is left out."""
        if self.card.tape is not None:
            raise EmulatorError(
                f"{self.overload} needs values from the card, for its result or for its shape. "
                "During graph capture nothing runs, so there are none."
            )
        if self.name != "_local_scalar_dense":  # that is `.item()`, a plain copy
            self.card.note("launch", self.name)
        self.card.wait(self.name, torch.get_device_module("npu").current_stream().npu_stream)
        self.card.note("download", self.name)
        out = kwargs.pop("out", None)
        host = self.overload if out is None else self.overload.overloadpacket
        computed = host(*on_host(args), **on_host(kwargs))
        card = next(tensor.device for tensor in tensors((args, kwargs)) if not tensor.is_cpu)
        results = [torch.empty(r.shape, dtype=r.dtype, device=card) for r in tensors(computed)]
        if out is not None:
            results = [out.resize_(computed.shape)]
        numbers.store(self.name, computed, on_host(results))
        return tuple(results) if len(results) > 1 else results[0] if results else computed

    def launch(self, call: Call, keys: torch.DispatchKeySet, args: Any, kwargs: Any) -> Any:
        card = self.card
        seed = self.seed(args, kwargs)
        if operator := numbers.our_operator(self.overload):
            numbers.check(operator, args, kwargs)
        results = self.adapter(keys, args, kwargs)
        if not call.worked:  # a view, a question, or an empty tensor
            return results
        function = numbers.host_function(self.overload)
        if seed is not None:
            function = numbers.with_seed(function, seed)
        outputs = [on_host(result) for result in tensors(results)]
        step = Step(self.name, function, on_host(args), on_host(kwargs), outputs, [])
        if card.tape is not None:
            used = tensors((args, kwargs, results))
            storages = [t.untyped_storage() for t in used if t.numel() and not t.is_cpu]
            # A storage that cannot be resized borrows its memory, and says nothing of its owner.
            step.memory = [(s.data_ptr(), weakref.ref(s)) for s in storages if s.resizable()]
            card.tape.append(step)
            return results
        card.submit(step)
        for kind, stream in call.in_flight.items():
            hold = Upload if kind == "upload" else Download
            pinned = (t for t in tensors((args, results)) if t.is_cpu and t.is_pinned())
            for tensor in dict.fromkeys(pinned):
                card.submit(partial(card.streams.add, stream, hold, tensor))
        return results

    def seed(self, args: Any, kwargs: Any) -> int | None:
        """A random operator's seed, from the npu generator, which the real adapter advances."""
        if torch.Tag.nondeterministic_seeded not in self.overload.tags:
            return None
        given = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator))
        npu = torch.get_device_module("npu")
        generator = next(given, npu.default_generators[npu.current_device()])
        place = generator.get_offset() if self.card.tape is None else -len(self.card.tape) - 2
        return hash((generator.initial_seed(), place)) % 2**63


def npu_overloads() -> Iterator[torch._ops.OpOverload]:
    """The operators that torch_npu has kernels for, among torch's and its own."""
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
        namespace, _, full_name = qualified.partition("::")
        name, _, variant = full_name.partition(".")
        if namespace in ("aten", "npu") and name not in BOOKKEEPING:
            packet = getattr(getattr(torch.ops, namespace), name, None)
            if overload := getattr(packet, variant or "default", None):  # some were never declared
                yield overload


class Interception:
    """A `Kernel` over each of torch_npu's, which can be taken out of the dispatcher again."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self.kernels = [Kernel(card, overload) for overload in npu_overloads()]
        self.libraries: dict[str, Any] = {}

    def switch(self, computing: bool) -> None:
        if computing == self.card.computing:
            return
        self.card.computing = computing
        self.card.connect()
        if not computing:
            while self.libraries:
                self.libraries.popitem()[1]._destroy()
            self.card.streams.finish_all()
            return
        library: Any = torch.library.Library
        self.libraries = {name: library(name, "IMPL") for name in ("aten", "npu")}
        with warnings.catch_warnings(action="ignore"):  # torch warns of an overridden kernel
            for kernel in self.kernels:
                self.libraries[kernel.overload.namespace].impl(
                    kernel.overload, kernel, "PrivateUse1", with_keyset=True, allow_override=True
                )
            for name in CAUGHT_EARLY:
                skip = torch.library.fallthrough_kernel
                self.libraries["aten"].impl(name, skip, "AutogradPrivateUse1", allow_override=True)
