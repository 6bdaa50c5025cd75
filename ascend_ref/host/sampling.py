# Exported from notebooks/operators/11_sampling.md; last synced as 14f64e55dc61.
"""From a row of logits to a token, in a few passes and with no sort."""

import math

import numpy as np
import torch
from torch import Tensor

from ascend_ref.host.compiler import Kernel
from ascend_ref.host.launch import launch
from ascend_ref.host.rows import with_rows
from ascend_ref.host.simd import STRIP, Pointer, Vector, inline, load, routine, stack, store
from ascend_ref.host.vectors import exp, first_true, largest, maximum, minimum, splat, total, where


@inline
def strip(row: Pointer, start: int, size: int) -> Vector:
    return load(row + start, STRIP, size - start, -math.inf)


@routine
def first_maximum(row: Pointer, size: int) -> int:
    peaks = splat(-math.inf, STRIP)
    for start in range(0, size, STRIP):
        peaks = maximum(strip(row, start, size), peaks)
    peak = largest(peaks)
    for start in range(0, size, STRIP):
        lane: int = first_true(strip(row, start, size) >= peak)
        if lane < min(STRIP, size - start):
            return start + lane
    return 0  # every logit is NaN


@Kernel
def argmax_row(row: int, logits: Pointer, size: int, out: Pointer) -> None:
    out[row] = first_maximum(logits + row * size, size)


def argmax(logits: Tensor) -> Tensor:
    rows, size = logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    launch(argmax_row, rows, logits.contiguous(), size, out)
    return out


@Kernel
def draw_row(row: int, logits: Pointer, size: int, uniform: Pointer, out: Pointer) -> None:
    logits, weights = logits + row * size, stack(STRIP, "float32")
    out[row] = best = first_maximum(logits, size)  # stands if the row has no distribution
    peak, whole, running = logits[best], 0.0, 0.0
    for start in range(0, size, STRIP):
        whole += total(exp(strip(logits, start, size) - peak))
    target = uniform[row] * whole
    for start in range(0, size, STRIP):
        store(weights, exp(strip(logits, start, size) - peak))
        mass = total(load(weights, STRIP))
        if mass > 0 and running + mass >= target:
            for lane in range(min(STRIP, size - start)):
                if weights[lane] > 0:
                    out[row], running = start + lane, running + weights[lane]
                    if running >= target:
                        break
            return
        running += mass


def draw(logits: Tensor, uniform: Tensor) -> Tensor:
    rows, size = logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    launch(draw_row, rows, logits.contiguous(), size, uniform.contiguous(), out)
    return out


@routine
def weigh(row: Pointer, weights: Pointer, size: int, pivot: float) -> tuple[float, float, float]:
    """The weight of the logits above the pivot, and the nearest logits on each side of it."""
    mass, below, above = splat(0.0, STRIP), splat(-math.inf, STRIP), splat(math.inf, STRIP)
    for start in range(0, size, STRIP):
        values = strip(row, start, size)
        higher = values > pivot
        if weights is None:
            mass = mass + where(higher, splat(1.0, STRIP), 0.0)
        else:
            mass = mass + where(higher, load(weights + start, STRIP), 0.0)
        below = maximum(where(higher, -math.inf, values), below)
        above = minimum(where(higher, values, math.inf), above)
    return total(mass), largest(below), -largest(0.0 - above)


@routine
def cut(
    row: Pointer, weights: Pointer, size: int, low: float, high: float, wanted: float
) -> tuple[float, float]:
    """The lowest logit with less than `wanted` weight above it, and that weight."""
    kept = 0.0
    for _ in range(300):  # enough to halve the whole range of float32
        if not low < high:
            break
        middle = np.float32(0.5 * low + 0.5 * high)
        mass, below, above = weigh(row, weights, size, middle if middle < high else low)
        if mass < wanted:
            high, kept = below, mass
        else:
            low = above
    return high, kept


@Kernel
def filter_row(
    row: int, logits: Pointer, size: int, p: Pointer, k: Pointer, weights: Pointer, stride: int,
    out: Pointer,
) -> None:  # fmt: skip
    logits, out, weights = logits + row * size, out + row * size, weights + row * stride
    peak, ties = logits[first_maximum(logits, size)], size
    floor = weigh(logits, None, size, np.float32(-math.inf))[2]
    if k is not None:
        floor = cut(logits, None, size, floor, peak, float(k[row]))[0]
    if p is not None:  # noqa: SIM102
        if p[row] < 1:
            whole = splat(0.0, STRIP)
            for start in range(0, size, STRIP):
                values = strip(logits, start, size)
                store(weights + start, where(values >= floor, exp(values - peak), 0.0))
                whole = whole + load(weights + start, STRIP)
            wanted = float(p[row] * total(whole))
            floor, kept = cut(logits, weights, size, floor, peak, wanted)
            needed = (wanted - kept) / largest(exp(splat(floor - peak, 1)))
            ties = max(1, math.ceil(needed)) if needed < size else size
    for start in range((size - 1) // STRIP * STRIP, -1, -STRIP):
        values = strip(logits, start, size)
        store(out + start, where(values < floor, -math.inf, values), size - start)
        if ties < size and first_true((values >= floor) & (values <= floor)) < STRIP:
            for index in range(min(start + STRIP, size) - 1, start - 1, -1):
                if logits[index] == floor:  # as after a stable sort, the last ties survive
                    out[index], ties = floor if ties > 0 else -math.inf, ties - 1


def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    (rows, size), out = logits.shape, logits.new_empty(logits.shape)
    weights = logits.new_empty((rows, 0 if p is None else size + STRIP), dtype=torch.float32)
    p, k = (None if limit is None else limit.contiguous() for limit in (p, k))
    launch(filter_row, rows, logits.contiguous(), size, p, k, weights, weights.shape[1], out)
    return out


@Kernel
def forbid_row(row: int, logits: Pointer, gap: int, size: int, masks: Pointer, words: int) -> None:
    logits, lanes = logits + row * gap, stack(32, "int32")
    for lane in range(32):
        lanes[lane] = lane
    for start in range(0, size, 32):
        allowed = masks[row * words + start // 32] >> load(lanes, 32) & 1
        values = load(logits + start, 32, size - start)
        store(logits + start, where(allowed > 0, values, -math.inf), size - start)


def forbid(logits: Tensor, masks: Tensor) -> Tensor:
    rows, size = logits.shape
    launch(forbid_row, rows, logits, logits.stride(0), size, masks.contiguous(), masks.shape[1])
    return logits


@Kernel
def stand_row(
    row: int, logits: Pointer, gap: int, size: int, chosen: Pointer, ranks: Pointer,
    peaks: Pointer, spreads: Pointer,
) -> None:  # fmt: skip
    logits, count, mass = logits + row * gap, splat(0.0, STRIP), splat(0.0, STRIP)
    peak, own = logits[first_maximum(logits, size)], logits[min(max(chosen[row], 0), size - 1)]
    for start in range(0, size, STRIP):
        values = strip(logits, start, size)
        count, mass = where(values >= own, count + 1.0, count), mass + exp(values - peak)
    ranks[row], peaks[row], spreads[row] = min(total(count), size), peak, math.log(total(mass))


def standing(logits: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (rows, size), logits = logits.shape, with_rows(logits)
    ranks = logits.new_empty(rows, dtype=torch.int32)
    peaks, spreads = logits.new_empty((2, rows, 1), dtype=torch.float32)
    launch(
        stand_row, rows, logits, logits.stride(0), size, chosen.contiguous(), ranks, peaks, spreads
    )
    return ranks, peaks, spreads
