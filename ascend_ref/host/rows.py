# Exported from notebooks/operators/07_rows.md; last synced as 05503d660610.
"""Operators that treat each token's row by itself: norms, SwiGLU, rotation, the cache write."""

import math
from typing import Any

import torch
from torch import Tensor

from ascend_ref.host.compiler import Kernel
from ascend_ref.host.cpu import CPU
from ascend_ref.host.launch import launch, rows_of, share
from ascend_ref.host.simd import STRIP, Pointer, inline, load, move, prefetch, store
from ascend_ref.host.vectors import exp, fma, interleave, splat, swap_pairs, total


@Kernel
def norm_rows(
    task: int, each: int, rows: int, width: int, x: Pointer, other: Pointer, sums: Pointer,
    gamma: Pointer, epsilon: float, out: Pointer, reciprocals: Pointer,
) -> None:  # fmt: skip
    for row in rows_of(task, each, rows):
        start, squares = row * width, splat(0.0, STRIP)
        for i in range(0, width, STRIP):
            at, left = start + i, width - i
            if other is not None:
                store(sums + at, load(x + at, STRIP, left) + load(other + at, STRIP, left), left)
            value = load(sums + at, STRIP, left)  # read back, to norm the sum as it was rounded
            squares = fma(value, value, squares)
        reciprocals[row] = reciprocal = 1 / math.sqrt(total(squares) / width + epsilon)
        for i in range(0, width, STRIP):
            at, left = start + i, width - i
            value = load(sums + at, STRIP, left) * reciprocal
            store(out + at, value * load(gamma + i, STRIP, left), left)


def npu_add_rms_norm(
    x1: Tensor, x2: Tensor | None, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    x1, shape, width = x1.contiguous(), x1.shape, gamma.numel()
    x2, sums = (None, x1) if x2 is None else (x2.contiguous(), x1.new_empty(shape))
    out = x1.new_empty(shape)
    reciprocals = x1.new_empty(shape[: -gamma.ndim] + (1,) * gamma.ndim, dtype=torch.float32)
    tasks = share(x1.numel() // width, width)
    scaling = gamma.contiguous(), float(epsilon)
    launch(norm_rows, *tasks, width, x1, x2, sums, *scaling, out, reciprocals)
    return out, reciprocals, sums


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    return npu_add_rms_norm(input, None, gamma, epsilon)[:2]


WIDE = 4 * CPU.lanes


@Kernel
def swiglu_rows(task: int, each: int, rows: int, width: int, x: Pointer, out: Pointer) -> None:
    for row in rows_of(task, each, rows):
        for i in range(0, width, WIDE):
            gate = load(x + (2 * row * width + i), WIDE, width - i)
            up = load(x + ((2 * row + 1) * width + i), WIDE, width - i)
            store(out + (row * width + i), gate / (1.0 + exp(0.0 - gate)) * up, width - i)


def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    shape = list(input.shape)
    shape[dim] //= 2
    out, width = input.new_empty(shape), math.prod(shape[dim:])
    launch(swiglu_rows, *share(out.numel() // width, width), width, input.contiguous(), out)
    return out


@inline
def rotate(x: Pointer, out: Pointer, angles: Pointer, half: int, interleaved: int) -> None:
    for i in range(0, half, 16):
        left = half - i
        cos, sin = load(angles + i, 16, left), load(angles + (half + i), 16, left)
        if interleaved:
            pairs = load(x + 2 * i, 32, 2 * left)
            turned = swap_pairs(pairs) * interleave(0.0 - sin, sin)
            store(out + 2 * i, fma(pairs, interleave(cos, cos), turned), 2 * left)
        else:
            a, b = load(x + i, 16, left), load(x + (half + i), 16, left)
            store(out + i, a * cos - b * sin, left)
            store(out + (half + i), b * cos + a * sin, left)


@Kernel
def rope_rows(
    task: int, each: int, rows: int, query: Pointer, query_stride: int, query_out: Pointer,
    query_width: int, key: Pointer, key_stride: int, key_out: Pointer, key_width: int,
    positions: Pointer, cache: Pointer, limit: int, rotary: int, head: int, interleaved: int,
) -> None:  # fmt: skip
    both = (query, query_stride, query_out, query_width), (key, key_stride, key_out, key_width)
    for row in rows_of(task, each, rows):
        angles = cache + min(max(positions[row], 0), limit - 1) * rotary
        for x, stride, out, width in both:
            for start in range(0, width, head):
                source, target = x + (row * stride + start), out + (row * width + start)
                for at in range(0, head, STRIP):
                    prefetch(source + (2 * stride + at))
                rotate(source, target, angles, rotary // 2, interleaved)
                if rotary < head:
                    move(target + rotary, source + rotary, head - rotary)


def with_rows(x: Tensor) -> Tensor:
    """A matrix whose rows are contiguous, however far apart they are."""
    return x if x.stride(1) == 1 else x.contiguous()


def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    rotary_mode: str | None = "half",
    **_: Any,
) -> tuple[Tensor, Tensor]:
    angles = positions.contiguous(), cos_sin_cache.contiguous(), *cos_sin_cache.shape
    heads = head_size, rotary_mode == "interleave"
    query, key = with_rows(query), with_rows(key)
    outs, (rows, width) = (query.new_empty(query.shape), key.new_empty(key.shape)), query.shape
    sides = query, query.stride(0), outs[0], width, key, key.stride(0), outs[1], key.shape[1]
    launch(rope_rows, *share(rows, width), *sides, *angles, *heads)
    return outs


@Kernel
def scatter_rows(
    task: int, each: int, rows: int, width: int, key: Pointer, value: Pointer,
    key_cache: Pointer, value_cache: Pointer, slots: Pointer, capacity: int, value_width: int,
) -> None:  # fmt: skip
    for row in rows_of(task, each, rows):
        slot = slots[row]
        if 0 <= slot < capacity:  # a replayed graph has had no contract check
            move(key_cache + slot * width, key + row * width, width)
            move(value_cache + slot * value_width, value + row * value_width, value_width)


def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    **_: Any,
) -> None:
    blocks, block_size, heads, size = key_cache.shape
    tasks, slots = share(key.shape[0], heads * size), slot_mapping.contiguous()
    tensors = key, value, key_cache, value_cache
    capacity, value_width = blocks * block_size, heads * value.shape[2]
    launch(scatter_rows, *tasks, heads * size, *tensors, slots, capacity, value_width)
