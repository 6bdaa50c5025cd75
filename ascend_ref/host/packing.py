# Exported from notebooks/operators/08_packing.md; last synced as e6761002df78.
"""Weights laid out in panels: the host's counterpart of the card's NZ format."""

import math
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ascend_ref.host.compiler import Kernel
from ascend_ref.host.launch import ceil_div, launch, rows_of, share
from ascend_ref.host.pages import WEIGHTS
from ascend_ref.host.simd import Pointer, move
from ascend_ref.host.tiles import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    PANEL,
    W4A16,
    W8A8,
    Layout,
    nibble_shift,
)

LAYOUTS = {layout.stored: layout for layout in (FLOAT32, FLOAT16, BFLOAT16, W8A8)}
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # for copying bits of any type


@Kernel
def pack_panel(
    panel: int, source: Pointer, columns: int, length: int, column_stride: int, k_stride: int,
    out: Pointer, steps: int, depth: int,
) -> None:  # fmt: skip
    for k in range(steps * depth):
        target = out + ((panel * steps + k // depth) * PANEL * depth + k % depth)
        for lane in range(PANEL):
            column = panel * PANEL + lane
            inside = column < columns and k < length
            target[lane * depth] = source[column * column_stride + k * k_stride] if inside else 0


@Kernel
def pack_nibbles(
    panel: int, source: Pointer, columns: int, length: int, column_stride: int, k_stride: int,
    out: Pointer, steps: int, depth: int,
) -> None:  # fmt: skip
    """The card's words hold eight columns of one K; ours hold eight K of one column."""
    for step in range(steps):
        for lane in range(PANEL):
            column, word = panel * PANEL + lane, 0
            for part in range(min(8, length - 8 * step) if column < columns else 0):
                theirs = source[column // 8 * column_stride + (8 * step + part) * k_stride]
                word |= (theirs >> column % 8 * 4 & 15) << nibble_shift(part)
            out[(panel * steps + step) * PANEL + lane] = word ^ 0x88888888  # stored plus 8


def extent(weight: Tensor) -> tuple[int, int]:
    """N and K. Float weights are `[N, K]`, int8 weights `[K, N]` and int4 `[K, N / 8]`."""
    first, second = weight.shape
    if weight.is_floating_point():
        return first, second
    return second * (8 if weight.dtype == torch.int32 else 1), first


def panels_of(weight: Tensor, layout: Layout) -> Tensor:
    """The weight as `[panels, steps, PANEL, depth]`, padded with zeros; packed now if need be."""
    if isinstance(weight, PackedWeight):
        if weight.packing is layout:
            return weight.panels
        weight = weight.clone()
    columns, length = extent(weight)
    count, steps = ceil_div(columns, PANEL), ceil_div(length, layout.reach)
    panels = weight.new_empty((count, steps, PANEL, layout.depth))
    strides = weight.stride()[:: 1 if weight.is_floating_point() else -1]
    source, out = (tensor.view(INTEGERS[weight.itemsize]) for tensor in (weight.detach(), panels))
    kernel = pack_nibbles if layout is W4A16 else pack_panel
    launch(kernel, count, source, columns, length, *strides, out, steps, layout.depth)
    return panels


class Snapshot(Tensor):
    """A view of a packed weight is really a copy. A write to it would be lost, so it raises."""

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if writes and isinstance(first, cls):
            raise RuntimeError("a packed weight cannot be written in part: use weight.copy_(whole)")
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
            if isinstance(first, cls) and type(result) is Tensor:
                shared = result.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
                return result.as_subclass(cls) if shared else result
        return result


class PackedWeight(Tensor):
    """Has the weight's shape and dtype but holds only its panels. Other operations unpack it."""

    panels: Tensor
    packing: Layout
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, panels: Tensor, packing: Layout, shape: torch.Size) -> Self:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=panels.dtype, device=panels.device)
        self.panels, self.packing = panels, packing
        return self

    def unpack(self) -> Tensor:
        columns, length = extent(self)
        lanes = self.panels.view(INTEGERS[self.packing.depth * self.itemsize]).transpose(1, 2)
        matrix = lanes.contiguous().view(len(lanes) * PANEL, -1).view(self.dtype)[:columns]
        if self.packing is W4A16:
            shifts = torch.arange(0, 32, 4, dtype=torch.int32)
            ours = shifts.view(2, 4).T.flatten()
            nibbles = (matrix.unsqueeze(2) >> ours & 15 ^ 8).flatten(1)[:, :length]
            return (nibbles.T.reshape(length, -1, 8) << shifts).sum(2, dtype=torch.int32)
        matrix = matrix[:, :length] if self.is_floating_point() else matrix[:, :length].T
        return matrix.clone(memory_format=torch.contiguous_format)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            with torch.inference_mode(first.is_inference()):
                return cls(first.panels, first.packing, first.shape)
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view:
            with torch.inference_mode(first.is_inference()):  # a view must be of its base's kind
                views = func(first.unpack(), *args[1:], **kwargs)
                return tree_map_only(Tensor, lambda view: view.as_subclass(Snapshot), views)
        plain, options = tree_map_only(cls, cls.unpack, (args, kwargs))
        result, target = func(*plain, **options), kwargs.get("out", first)
        if func._schema.is_mutable and isinstance(target, cls):
            with torch.inference_mode():  # in place, since graphs hold the panels' address
                target.panels.copy_(panels_of(options.get("out", plain[0]), target.packing))
            return target
        return result

    def __setitem__(self, index: Any, value: Any) -> None:
        whole = self.unpack()
        whole[index] = value
        self.copy_(whole)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedWeight({list(self.shape)}, {self.packing.name})"


def pack(weight: Tensor, layout: Layout) -> PackedWeight:
    return PackedWeight(WEIGHTS.keep(panels_of(weight, layout)), layout, weight.shape)


def npu_format_cast(input: Tensor, acl_format: int, **_: Any) -> Tensor:
    if acl_format == 29:
        return pack(input, LAYOUTS[input.dtype])
    return input.unpack() if isinstance(input, PackedWeight) else input


@Kernel
def gather_columns(
    task: int, each: int, rows: int, ids: Pointer, limit: int, length: int, panels: Pointer,
    steps: int, depth: int, out: Pointer,
) -> None:  # fmt: skip
    for row in rows_of(task, each, rows):
        column = min(max(ids[row], 0), limit - 1)
        source = panels + (column // PANEL * steps * PANEL + column % PANEL) * depth
        for part in range(depth):
            for k in range(part, length, depth):
                out[row * length + k] = source[(k - part) * PANEL + part]


@Kernel
def gather_rows(
    task: int, each: int, rows: int, ids: Pointer, limit: int, length: int, table: Pointer,
    out: Pointer,
) -> None:  # fmt: skip
    for row in rows_of(task, each, rows):
        move(out + row * length, table + min(max(ids[row], 0), limit - 1) * length, length)


def embedding(ids: Tensor, table: Tensor) -> Tensor:
    limit, length = table.shape[0], math.prod(table.shape[1:])
    out = ids.new_empty(ids.shape + table.shape[1:], dtype=table.dtype)
    common = *share(ids.numel(), length), ids.contiguous(), limit, length
    if isinstance(table, PackedWeight):
        _, steps, _, depth = table.panels.shape
        launch(gather_columns, *common, table.panels, steps, depth, out)
    else:
        launch(gather_rows, *common, table.contiguous(), out)
    return out
