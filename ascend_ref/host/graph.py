# Exported from notebooks/operators/13_replay.md; last synced as 48f68d35c363.
"""The host's twin of an ACL graph: record the launches of a step once, then run them as one."""

import bisect
import weakref
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ascend_ref.host import elementwise
from ascend_ref.host.attention import length_table
from ascend_ref.host.launch import RECORDING, invariant, runner
from ascend_ref.host.packing import PackedWeight, embedding
from ascend_ref.host.steady import require_steady

aten = torch.ops.aten


class CaptureError(RuntimeError):
    """Something that a graph cannot hold, here or on a card."""


class Pool:
    """Memory for the tensors made during capture. Graphs that never run together may share it."""

    def __init__(self) -> None:
        self.blocks: dict[int, Any] = {}  # arrays of bytes, by address
        self.free: list[tuple[int, int]] = []  # sizes and addresses, in order

    @property
    def nbytes(self) -> int:
        return sum(len(block) for block in self.blocks.values())

    def empty_like(self, model: Tensor) -> Tensor:
        """Lend the smallest free block that fits, until the last tensor that views it is gone."""
        size = max(64, -(-model.untyped_storage().nbytes() // 64) * 64)
        if (index := bisect.bisect_left(self.free, (size, 0))) < len(self.free):
            size, address = self.free.pop(index)
        else:
            memory = np.zeros(size + 64, np.uint8)
            skip = -memory.ctypes.data % 64
            address = memory.ctypes.data + skip
            self.blocks[address] = memory[skip : skip + size]
        lease = self.blocks[address].view()
        weakref.finalize(lease, bisect.insort, self.free, (size, address)).atexit = False
        return laid_over(lease, model)

    def borrow(self, tensor: Tensor) -> Tensor:
        """The same memory, through a tensor that does not stop the pool from reusing it."""
        if isinstance(tensor, PackedWeight):
            return tensor
        block = self.blocks.get(tensor.untyped_storage().data_ptr())
        return tensor if block is None else laid_over(block, tensor)


def laid_over(memory: Any, model: Tensor) -> Tensor:
    flat = torch.frombuffer(memory, dtype=model.dtype)
    return flat.as_strided(model.shape, model.stride(), model.storage_offset())


class HostGraph:
    """Has the methods of `torch.npu.NPUGraph`, and its rules."""

    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []  # a run of launches is a single step
        self.launches = 0
        self.pending: list[bytes] = []
        self.held: dict[int, object] = {}  # outside memory that the launches point into
        self.lengths: dict[object, Tensor] = {}
        self.limits: set[tuple[int, int, bool]] = set()
        self.pool, self.begun, self.captured = Pool(), False, False

    def capture_begin(self, pool: Pool | None = None) -> None:
        if RECORDING.graph is not None or self.begun:
            raise CaptureError("a graph is captured once, and only one at a time")
        self.pool, self.begun, RECORDING.graph = pool or self.pool, True, self
        RECORDER.__enter__()  # type: ignore[no-untyped-call]

    def capture_end(self) -> None:
        if RECORDING.graph is not self:
            raise CaptureError("this graph is not being captured")
        RECORDER.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        self.close_run()
        self.captured, RECORDING.graph = True, None

    def replay(self) -> None:
        if not self.captured or RECORDING.graph is not None:
            raise CaptureError("a graph is replayed after its capture, and outside any other")
        with torch.inference_mode():
            for step in self.steps:
                step()

    def add_launch(self, record: bytes, arguments: Sequence[object]) -> None:
        self.pending.append(record)
        self.launches += 1
        for argument in arguments:
            if isinstance(argument, Tensor):
                storage = argument.untyped_storage()
                if storage.data_ptr() not in self.pool.blocks:
                    self.held[id(storage)] = storage

    def close_run(self) -> None:
        if self.pending:
            run, records, count = runner(), b"".join(self.pending), len(self.pending)
            self.steps.append(lambda: run(records, count))
            self.pending = []

    def add_call(self, func: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
        """Record an operation that has no kernel here, for torch to run at each replay."""
        args, kwargs, outputs = tree_map_only(Tensor, self.pool.borrow, (args, kwargs, outputs))

        def step() -> None:
            for output, value in zip(outputs, tree_leaves(func(*args, **kwargs)), strict=False):
                output.copy_(value)

        self.close_run()
        self.steps.append(step)

    def add_lengths(
        self, totals: Sequence[int], lengths: Sequence[int], limits: tuple[int, int, bool]
    ) -> Tensor:
        """Layers with equal lengths read one table, so an update writes once for them all."""
        self.limits.add(limits)
        return self.lengths.setdefault((*totals, *lengths), length_table(totals, lengths))

    def update(
        self,
        *,
        actual_seq_lengths: Sequence[int] | None = None,
        actual_seq_lengths_kv: Sequence[int] | None = None,
    ) -> None:
        """Give every attention call new lengths. Replay trusts them, so they are checked here."""
        totals, lengths = actual_seq_lengths, actual_seq_lengths_kv
        tables = [table.numpy().reshape(2, -1)[:, 1:] for table in self.lengths.values()]
        if any(
            new is not None and len(new) != t.shape[1] for new in (totals, lengths) for t in tables
        ):
            raise ValueError("a list of lengths keeps the size that it was captured with")
        for tokens, capacity, paged in self.limits:
            if totals is not None and not (rising(totals) and totals[-1] == tokens):
                raise ValueError(f"`actual_seq_lengths` is a running total that ends at {tokens}")
            if lengths is not None and not 0 <= min(lengths) <= max(lengths) <= capacity:
                raise ValueError(f"KV lengths are between 0 and {capacity}")
            if lengths is not None and not paged and not rising(lengths):
                raise ValueError("without a block table, the KV lengths are a running total")
        for table in tables:
            for row, new in zip(table, (totals, lengths), strict=True):
                if new is not None:
                    row[:] = new


def rising(totals: Sequence[int]) -> bool:
    return all(a <= b for a, b in pairwise([0, *totals]))


EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
# `tolist` and `numpy` reach the dispatcher only as `resolve_neg`.
READS = {aten._local_scalar_dense, aten.resolve_neg, aten.equal, aten.allclose}


def predict(func: Any, args: Any, kwargs: Any) -> Any:
    """The results' shapes, as tensors on the meta device."""

    def hollow(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    if any(argument.name == "device" for argument in func._schema.arguments):
        kwargs = {**kwargs, "device": "meta"}
    if func is aten.new_empty.default:  # most of a capture, so it goes the short way
        return func(*args, **kwargs)
    args, kwargs = tree_map_only(Tensor, hollow, (args, kwargs))
    try:
        return func(*args, **kwargs)
    except NotImplementedError as error:
        raise CaptureError(f"the shape of {func}'s result is unknown during capture") from error


def launch_natively(func: Any, args: Any, kwargs: Any, out: Any) -> bool:
    """Record a common torch operation as a launch, if one of our kernels fits it."""
    if any(isinstance(argument, PackedWeight) for argument in args):
        return False
    if func in (aten.copy_.default, aten.clone.default, aten._to_copy.default):
        return elementwise.copy(out, args[func is aten.copy_.default])
    if func in (aten.add.Tensor, aten.add_.Tensor, aten.mul.Tensor, aten.mul_.Tensor):
        (x, y), alpha = args, kwargs.get("alpha", 1)
        multiply = func.overloadpacket in (aten.mul, aten.mul_)
        if invariant() and not (alpha == 1 and isinstance(y, Tensor) and y.ndim):
            return False  # torch may round a number before it uses it
        if isinstance(y, Tensor):
            return isinstance(x, Tensor) and elementwise.combine(
                out, x, y, alpha, multiply=multiply
            )
        return elementwise.combine(out, x, None, alpha * y, multiply=multiply)
    return False


def selects_rows(func: Any, args: Any) -> bool:
    if func is not aten.index_select.default or isinstance(args[0], PackedWeight):
        return False
    table, dim, ids = args
    known = table.dtype in elementwise.FLOATS | elementwise.INTEGERS
    vector = ids.ndim == 1 and ids.dtype in (torch.int32, torch.int64)
    return bool(dim == 0 and vector and known and table.ndim and table.numel())


class Recorder(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sees every torch operation during a capture, and computes none."""

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        graph, kwargs = RECORDING.graph, kwargs or {}
        if func.overloadpacket in READS:
            raise CaptureError("a tensor's value cannot be read during capture: it has none yet")
        if func.overloadpacket in EMPTY:
            return graph.pool.empty_like(predict(func, args, kwargs))
        with self:  # look inside anything that is made of other operations
            if func.namespace in ("vllm", "vllm_ir"):
                return func.redispatch(CPU_KEY, *args, **kwargs)
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            if selects_rows(func, args):
                return embedding(args[2], args[0])
        if func.is_view or func is aten._unsafe_view.default or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        return self.record(graph, func, args, kwargs)

    def record(self, graph: HostGraph, func: Any, args: Any, kwargs: Any) -> Any:
        if invariant():
            require_steady(func, args)
        schema = func._schema
        if schema.is_mutable and all(result.alias_info for result in schema.returns):
            written = [kwargs[a.name] for a in schema.arguments if a.is_out] or args[:1]
            fresh, result = [], written[0] if len(schema.returns) == 1 else tuple(written)
            result = result if schema.returns else None
        else:
            result = tree_map_only(Tensor, graph.pool.empty_like, predict(func, args, kwargs))
            fresh = tree_leaves(result)
            if not all(isinstance(leaf, Tensor) for leaf in fresh):
                raise CaptureError(f"{func} returns a value that is unknown during capture")
        if not launch_natively(func, args, kwargs, result):
            graph.add_call(func, args, kwargs, fresh)
        return result


CPU_KEY = torch.DispatchKeySet(torch.DispatchKey.CPU)
RECORDER = Recorder()  # type: ignore[no-untyped-call]
