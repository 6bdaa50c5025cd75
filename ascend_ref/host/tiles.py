# Exported from notebooks/operators/08_packing.md; last synced as e16f0d7f0056.
"""The inner loop of every matrix product: a few rows times one panel, summed in registers."""

import functools
from dataclasses import dataclass, field

import numpy as np
import torch

from ascend_ref.host.cpu import CPU
from ascend_ref.host.simd import (
    STRIP,
    Function,
    Pointer,
    Vector,
    forget,
    inline,
    load,
    prefetch,
    routine,
    stack,
    store,
    unrolled,
    view,
)
from ascend_ref.host.vectors import bits, dot_bf16, dot_int8, floats, fma, int16_pairs, splat

ROWS, PANEL = 6, CPU.panel
TWO_PANELS = 2 * PANEL


@dataclass(frozen=True, eq=False)
class Layout:
    """How a kind of weight is stored, and how the CPU multiplies by it.

    A panel is `[steps, PANEL, depth]`: each step holds `depth` successive K values of `PANEL`
    columns. `expand(step, part)` turns one of a step's `parts` into a vector, a lane to a column,
    and `multiply_add(x, vector, sums)` takes 32 bits of x, as `staged`, for each part.
    """

    name: str
    stored: torch.dtype
    depth: int
    parts: int
    expand: Function = field(repr=False)
    multiply_add: Function = field(default=fma, repr=False)
    staged: torch.dtype = torch.float32
    excess: int = 0  # what the multiplication adds to every weight, to make it unsigned

    @functools.cached_property
    def reach(self) -> int:
        """K values in a step."""
        return self.parts * 4 // self.staged.itemsize

    @property
    def lines(self) -> int:
        """Cache lines in a step."""
        return max(1, PANEL * self.depth * self.stored.itemsize // 64)

    @property
    def sums(self) -> str:
        return "float32" if self.staged.is_floating_point else "int32"


@inline
def as_floats(step: Pointer, part: int) -> Vector:
    return floats(load(step, PANEL))


@inline
def as_words(step: Pointer, part: int) -> Vector:
    return load(view(step, "int32"), PANEL)


@inline
def bf16_half(step: Pointer, part: int) -> Vector:
    """A bfloat16 is the top half of a float32, so a pair unpacks with a shift and a mask."""
    words = as_words(step, 0)
    return bits(words & -0x10000 if part else words << 16)


@inline
def int8_pairs(step: Pointer, part: int) -> Vector:
    return int16_pairs(load(step, TWO_PANELS))


@inline
def nibble_shift(k: int) -> int:
    """Where a word keeps its kth nibble: the even ones in its low half, the odd in its high."""
    return k // 2 * 4 + k % 2 * 16


@inline
def int4_nibble(step: Pointer, part: int) -> Vector:
    """A nibble masked where it lies is too large by a power of 16, which `FACTORS` takes off x."""
    words = as_words(step, 0)
    return floats(words & 15 << nibble_shift(part) if part < 7 else words >> 28 & 15)


@inline
def int8_as_bf16(step: Pointer, part: int) -> Vector:
    even, odd = bits(as_floats(step, 0)), bits(as_floats(step + PANEL, 0))
    return odd | even >> 16 & 0xFFFF


@inline
def int4_as_bf16(step: Pointer, part: int) -> Vector:
    words = as_words(step, 0)
    return (words >> 4 * part - 3 if part else words << 3) & 0x00780078 | 0x41804180


FACTORS = torch.from_numpy(
    np.array([2.0 ** -nibble_shift(k % 8 % 7) for k in range(STRIP)], np.float32)
)
FLOAT32 = Layout("float32", torch.float32, 1, 1, as_floats)
FLOAT16 = Layout("float16", torch.float16, 1, 1, as_floats)
BFLOAT16 = Layout("bfloat16", torch.bfloat16, 2, 2, bf16_half)
if CPU.bf16_dot is not None:
    BFLOAT16 = Layout("bfloat16", torch.bfloat16, 2, 1, as_words, dot_bf16, torch.bfloat16)
W8A8 = Layout("w8a8", torch.int8, 2, 1, int8_pairs, dot_int8, torch.int16)
if CPU.int8_depth == 4:
    W8A8 = Layout("w8a8", torch.int8, 4, 1, as_words, dot_int8, torch.int8, CPU.int8_bias)
W8A16 = Layout("w8a16", torch.int8, 1, 1, as_floats)
W4A16 = Layout("w4a16", torch.int32, 1, 8, int4_nibble, excess=8)
PAIRED = {  # other ways to read the same panels
    W8A16: Layout("w8a16-pairs", torch.int8, 2, 1, int8_as_bf16, dot_bf16, torch.bfloat16),
    W4A16: Layout("w4a16-pairs", torch.int32, 1, 4, int4_as_bf16, dot_bf16, torch.bfloat16, 24),
}


@inline
def copy_cell(cell: int, target: Pointer, source: Pointer) -> None:
    store(target + cell * PANEL, load(source + cell * PANEL, PANEL))


@inline
def fill_cell(cell: int, target: Pointer, value: float) -> None:
    store(target + cell * PANEL, splat(value, PANEL))


@functools.cache
def row_adder(multiply_add: Function) -> Function:
    @inline
    def add_row(row: int, sums: Pointer, x: Pointer, row_stride: int, vector: Vector) -> None:
        place = sums + row * PANEL
        store(place, multiply_add(x[row * row_stride], vector, load(place, PANEL)))

    return add_row


def tile(layout: Layout, rows: int, panels: int = 1) -> Function:
    """A loop for exactly this many rows and panels, so that every sum stays in a register."""
    expand, parts, kind, lines = layout.expand, layout.parts, layout.sums, layout.lines
    size, room, zero = PANEL * layout.depth, rows * panels * PANEL, 0.0 if kind == "float32" else 0
    width, unit = layout.stored.itemsize, "float32" if layout.staged == torch.float32 else "int32"
    add_rows, crowded = unrolled(rows, row_adder(layout.multiply_add)), parts > 1 and rows > 4
    copy, fill = unrolled(rows * panels, copy_cell), unrolled(rows * panels, fill_cell)

    @inline
    def add_part(part: int, sums: Pointer, x: Pointer, stride: int, weights: Pointer) -> None:
        add_rows(sums, x + part, stride, expand(weights, part))
        if crowded:
            forget()

    add_step = unrolled(parts, add_part)

    @inline
    def run(
        x: Pointer, stride: int, weights: Pointer, gap: int, steps: int, out: Pointer,
        resume: bool, ahead: Pointer, pace: int,
    ) -> None:  # fmt: skip
        sums, x = stack(room, kind), view(x, unit)
        copy(sums, out) if resume else fill(sums, zero)
        for _ in range(steps):
            for line in range(lines):
                for panel in range(panels):
                    prefetch(ahead + (panel * gap * width + line * pace))
            add_step(sums, x, stride, weights)
            if panels > 1:
                add_step(sums + rows * PANEL, x, stride, weights + gap)
            x, weights, ahead = x + parts, weights + size, ahead + lines * pace
        copy(out, sums)

    return run


@functools.cache
def multiplier(layout: Layout) -> Function:
    """`multiply(rows, ...)` runs the tile for 1 to 6 rows; 0 means one row and two panels."""
    one, two, three, four, five, six = (tile(layout, rows) for rows in range(1, ROWS + 1))
    twin = tile(layout, 1, 2)

    @routine
    def multiply(rows: int, *arguments: Pointer) -> None:
        if rows == 6:
            six(*arguments)
        elif rows == 5:
            five(*arguments)
        elif rows == 4:
            four(*arguments)
        elif rows == 3:
            three(*arguments)
        elif rows == 2:
            two(*arguments)
        elif rows == 1:
            one(*arguments)
        else:
            twin(*arguments)

    return multiply
