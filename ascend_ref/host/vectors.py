# Exported from notebooks/operators/05_vectors.md; last synced as f23b0e7d43bf.
"""Arithmetic on vectors: operators, reductions, the exponential, and the CPU's dot products."""

import operator
from typing import Any

from llvmlite import ir
from numba.core import types

from ascend_ref.host.cpu import CPU
from ascend_ref.host.simd import (
    I16,
    I32,
    I64,
    Site,
    Vector,
    VectorType,
    first_vector,
    inline,
    primitive,
    scalar_type,
    widen,
)

MIXED = [(VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)]
ARITHMETIC = {  # the instruction for floats, and the one for integers
    operator.add: ("fadd", "add"),
    operator.sub: ("fsub", "sub"),
    operator.mul: ("fmul", "mul"),
    operator.truediv: ("fdiv", ""),
    operator.and_: ("", "and_"),
    operator.or_: ("", "or_"),
    operator.lshift: ("", "shl"),
    operator.rshift: ("", "ashr"),
}
COMPARISONS = {operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">="}


def define_operator(word: Any) -> None:
    def result(*given: Any) -> Any:
        vector = first_vector(*given)
        return VectorType("bool", vector.lanes) if word in COMPARISONS else vector

    @primitive(result, word, MIXED)
    def emit(site: Site, left: Any, right: Any) -> Any:
        like, builder = first_vector(*site.types), site.builder
        pair, whole = (
            (site.spread(0, left, like), site.spread(1, right, like)),
            like.kind != "float32",
        )
        if word in COMPARISONS:
            return (builder.icmp_signed if whole else builder.fcmp_ordered)(
                COMPARISONS[word], *pair
            )
        return getattr(builder, ARITHMETIC[word][whole])(*pair)


for word in (*ARITHMETIC, *COMPARISONS):
    define_operator(word)


@primitive(
    lambda x, lanes: VectorType(
        "int32" if isinstance(x, types.Integer) else "float32", lanes.literal_value
    )
)
def splat(site: Site, value: Any, _: Any) -> Any:
    """`splat(number, lanes)`"""
    return site.spread(0, value, site.result)


@primitive(first_vector)
def fma(site: Site, *values: Any) -> Any:
    """`a * b + c`, in one instruction where the CPU has one."""
    vectors = (site.spread(position, value, site.result) for position, value in enumerate(values))
    return site.call(f"llvm.fmuladd.v{site.result.lanes}f32", site.result.llvm, *vectors)


@primitive(lambda _, *choices: first_vector(*choices))
def where(site: Site, mask: Any, yes: Any, no: Any) -> Any:
    yes, no = site.spread(1, yes, site.result), site.spread(2, no, site.result)
    return site.builder.select(mask, yes, no)


@inline
def maximum(a: Vector, b: Vector) -> Vector:
    """Where either is NaN this gives `b`, as x86's instruction does."""
    return where(a > b, a, b)


@inline
def minimum(a: Vector, b: Vector) -> Vector:
    return where(a < b, a, b)


@primitive(lambda vector: VectorType("float32", vector.lanes))
def floats(site: Site, vector: Any) -> Any:
    return vector if site.types[0] == site.result else site.builder.sitofp(vector, site.result.llvm)


@primitive(
    lambda vector: VectorType("int32" if vector.kind == "float32" else "float32", vector.lanes)
)
def bits(site: Site, vector: Any) -> Any:
    """The same bits, as integers if they were floats and as floats if they were integers."""
    return site.builder.bitcast(vector, site.result.llvm)


@primitive(lambda vector, _: VectorType(vector.kind, 2 * vector.lanes))
def interleave(site: Site, even: Any, odd: Any) -> Any:
    lanes = even.type.count
    return site.pick(even, [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)], odd)


@primitive(first_vector)
def swap_pairs(site: Site, vector: Any) -> Any:
    return site.pick(vector, [lane ^ 1 for lane in range(vector.type.count)])


def reduce(site: Site, vector: Any, combine: Any) -> Any:
    """Fold a vector in a fixed order, so that a sum has the same bits on every run."""
    while (lanes := vector.type.count) > 1:
        size = lanes // (3 if lanes % 3 == 0 else 2)
        vector, *others = (site.pick(vector, range(i, i + size)) for i in range(0, lanes, size))
        for other in others:
            vector = combine(vector, other)
    return site.builder.extract_element(vector, I32(0))


@primitive(scalar_type)
def total(site: Site, vector: Any) -> Any:
    return reduce(site, vector, site.builder.fadd)


@primitive(scalar_type)
def largest(site: Site, vector: Any) -> Any:
    builder = site.builder
    return reduce(site, vector, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@primitive(lambda _: types.int64)
def first_true(site: Site, mask: Any) -> Any:
    """The first lane that is set, or the number of lanes if none is."""
    packed = site.builder.bitcast(mask, ir.IntType(mask.type.count))
    return site.builder.zext(site.builder.cttz(packed, ir.IntType(1)(0)), I64)


ROUNDER = 1.5 * 2**23  # adding this to a float32 leaves its nearest integer in the low bits


@inline
def exp(x: Vector) -> Vector:
    """As 2^whole * 2^fraction, to a few parts in a million. Exactly zero below -88."""
    x = minimum(127.0, maximum(-127.0, x * 1.4426950408889634))
    shifted = x + (ROUNDER + 127)
    fraction = x - (shifted - (ROUNDER + 127))
    power = fma(fma(fraction, 1.32647e-3, 9.67151e-3), fraction, 5.550734e-2)
    power = fma(fma(fma(power, fraction, 0.24022242), fraction, 0.69314698), fraction, 1.0)
    return power * bits(bits(shifted) << 23)


class BrainFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat, which llvmlite has no name for."""

    def _to_string(self) -> str:
        return "bfloat"


def by_register(site: Site, name: str, sums: Any, operands: list[Any]) -> Any:
    """Apply a dot-product instruction, which is exactly one register wide, to wider vectors."""
    builder, results = site.builder, []
    view = ir.VectorType(BrainFloat() if "bf16" in name else I16, 2 * CPU.lanes)
    view = ir.VectorType(I32, CPU.lanes) if "vpdp" in name else view
    for start in range(0, sums.type.count, CPU.lanes):
        old, *pair = (site.pick(v, range(start, start + CPU.lanes)) for v in (sums, *operands))
        pair = [builder.bitcast(operand, view) for operand in pair]
        if "pmadd" in name:  # the only one that does not accumulate
            results.append(builder.add(old, site.call(name, old.type, *pair)))
        else:
            results.append(site.call(name, old.type, old, *pair))
    while len(results) > 1:
        low, high, *results = results
        results.append(site.pick(low, range(2 * low.type.count), high))
    return results[0]


def fields(site: Site, words: Any, element: Any) -> list[Any]:
    """Split each 32-bit lane into the short numbers that it holds."""
    count = 32 // element.width
    flat = site.builder.bitcast(words, ir.VectorType(element, words.type.count * count))
    return [site.pick(flat, range(field, flat.type.count, count)) for field in range(count)]


@primitive(lambda x, weights, sums: sums)
def dot_bf16(site: Site, x: Any, weights: Any, sums: Any) -> Any:
    """To each sum, add the two products of the bfloat16 pairs in `x` and in its weight lane."""
    builder, x = site.builder, site.spread(0, x, site.types[1])
    if CPU.bf16_dot:
        return by_register(site, CPU.bf16_dot, sums, [weights, x])
    for pair in zip(fields(site, weights, I16), fields(site, x, I16), strict=True):
        sums = builder.fadd(sums, builder.fmul(*(widen(site, v, "bfloat16") for v in pair)))
    return sums


@primitive(lambda x, weights, sums: sums)
def dot_int8(site: Site, x: Any, weights: Any, sums: Any) -> Any:
    """The same for two int16 or four int8 a lane, with `CPU.int8_bias` added to the weights."""
    builder, x, words = site.builder, site.spread(0, x, site.types[1]), sums.type
    if CPU.int8_bias:
        weights = builder.xor(weights, words(-0x7F7F7F80))  # flip each byte's top bit
    if CPU.int8_dot:
        return by_register(site, CPU.int8_dot, sums, [weights, x])
    element = ir.IntType(32 // CPU.int8_depth)
    extend = builder.zext if CPU.int8_bias else builder.sext
    for w, value in zip(fields(site, weights, element), fields(site, x, element), strict=True):
        sums = builder.add(sums, builder.mul(extend(w, words), builder.sext(value, words)))
    return sums


@primitive(lambda vector: VectorType("int32", vector.lanes // 2))
def int16_pairs(site: Site, vector: Any) -> Any:
    short = site.builder.trunc(vector, ir.VectorType(I16, vector.type.count))
    return site.builder.bitcast(short, site.result.llvm)
