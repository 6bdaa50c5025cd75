# Exported from notebooks/operators/04_pointers.md; last synced as cda2284f6764.
"""The vocabulary that kernels are written in: typed pointers and vectors, for numba.

A vector may have any number of lanes; LLVM spreads it over the registers of the CPU at hand.
Memory may hold any dtype, but a vector holds float32 or int32, so one kernel serves them all.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_jitable, register_model

# These exist only inside compiled code, where numba infers and checks their exact types.
Pointer: TypeAlias = Any
Vector: TypeAlias = Any
Function: TypeAlias = Callable[..., Any]

STRIP = 32  # lanes that a loop along a row takes at a time
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, ADDRESS = ir.FloatType(), I8.as_pointer()
ELEMENTS = {"bool": ir.IntType(1), "int8": I8, "int16": I16, "int32": I32, "int64": I64}
ELEMENTS |= {"float32": F32, "float16": ir.HalfType(), "bfloat16": I16}

OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
inline: Callable[[Function], Function] = register_jitable(forceinline=True, **OPTIONS)
routine: Callable[[Function], Function] = register_jitable(**OPTIONS)


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        self.element, self.kind = element, "float32" if "float" in element else "int32"
        super().__init__(f"{element}*")


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, kind: str, lanes: int) -> None:
        self.kind, self.lanes = kind, lanes
        self.llvm = ir.VectorType(ELEMENTS[kind], lanes)
        super().__init__(f"{kind}x{lanes}")


for ours in (PointerType, VectorType):
    register_model(ours)(
        lambda manager, kind: models.PrimitiveModel(manager, kind, getattr(kind, "llvm", ADDRESS))
    )


class Site:
    """One use of a primitive: where its instructions go, and the types that it was given."""

    def __init__(self, context: Any, builder: Any, signature: Any) -> None:
        self.context, self.builder = context, builder
        self.types, self.result = signature.args, signature.return_type

    def call(self, name: str, result: Any, *values: Any) -> Any:
        kind = ir.FunctionType(result, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, values)

    def pick(self, vector: Any, lanes: Any, other: Any = None) -> Any:
        order = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self.builder.shuffle_vector(vector, vector if other is None else other, order)

    def spread(self, position: int, value: Any, like: VectorType) -> Any:
        """An argument as a vector. A number is repeated in every lane."""
        if isinstance(self.types[position], VectorType):
            return value
        value = self.context.cast(
            self.builder, value, self.types[position], getattr(types, like.kind)
        )
        return self.pick(
            self.builder.insert_element(like.llvm(None), value, I32(0)), [0] * like.lanes
        )

    def reserve(self, held: Any) -> Any:
        """Room on the stack. Numba's own helper would fill it with zeros, one by one."""
        with self.builder.goto_entry_block():
            slot = self.builder.alloca(held)
            slot.align = 64
            return self.builder.bitcast(slot, ADDRESS)

    def typed(self, pointer: Any, held: Any) -> Any:
        return self.builder.bitcast(pointer, held.as_pointer())


def primitive(result: Function, overloads: Any = None, on: Any = None) -> Callable[..., Function]:
    """Teach numba a word. `result` maps argument types to its type; the function emits its IR.

    With `overloads`, the word is that Python operator, for the argument types in `on`.
    """

    def define(emit: Function) -> Function:
        word, patterns = overloads or emit, on or [(types.VarArg(types.Any),)]

        class Typing(templates.AbstractTemplate):  # type: ignore[misc]
            key = staticmethod(word)
            prefer_literal = True  # so that a constant can give a vector its width

            def generic(self, given: Any, _: Any) -> Any:
                if on and not any(all(map(isinstance, given, pattern)) for pattern in on):
                    return None
                kept = map(types.unliteral, given) if on else given
                return templates.signature(result(*given), *kept)

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(Site(context, builder, signature), *values)
            return context.get_dummy_value() if signature.return_type == types.none else value

        templates.infer_global(word, types.Function(Typing))
        for pattern in patterns:
            lower_builtin(word, *pattern)(lower)
        return emit

    return define


def nothing(*_: Any) -> Any:
    return types.none


def first_vector(*given: Any) -> Any:
    return next(kind for kind in given if isinstance(kind, VectorType))


def widen(site: Site, held: Any, element: str) -> Any:
    """From a vector as memory holds it to float32 or int32."""
    builder, lanes = site.builder, held.type.count
    words, singles = ir.VectorType(I32, lanes), ir.VectorType(F32, lanes)
    if element == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(held, words), words(16)), singles)
    return builder.fpext(held, singles) if "float" in element else builder.sext(held, words)


def narrow(site: Site, vector: Any, element: str) -> Any:
    """The way back. Floats round to the nearest, ties to even, as torch's do."""
    builder, lanes = site.builder, vector.type.count
    words, held = ir.VectorType(I32, lanes), ir.VectorType(ELEMENTS[element], lanes)
    if element == "bfloat16":
        bits = builder.bitcast(vector, words)
        odd = builder.and_(builder.lshr(bits, words(16)), words(1))
        rounded = builder.lshr(builder.add(builder.add(bits, words(0x7FFF)), odd), words(16))
        vector = builder.select(
            builder.fcmp_unordered("uno", vector, vector), words(0x7FC0), rounded
        )
    return (builder.fptrunc if element in ("float16", "float32") else builder.trunc)(vector, held)


@primitive(lambda pointer, _: pointer, operator.add, [(PointerType, types.Integer)])
def advance(site: Site, pointer: Any, count: Any) -> Any:
    count = site.context.cast(site.builder, count, site.types[1], types.int64)
    size = site.context.get_abi_sizeof(ELEMENTS[site.types[0].element])
    return site.builder.gep(pointer, [site.builder.mul(count, I64(size))])


@primitive(lambda _, element: PointerType(element.literal_value))
def view(site: Site, source: Any, _: Any) -> Any:
    """`view(pointer or integer address, "int32")`"""
    return source if source.type == ADDRESS else site.builder.inttoptr(source, ADDRESS)


@primitive(lambda _: types.int64)
def address(site: Site, pointer: Any) -> Any:
    return site.builder.ptrtoint(pointer, I64)


@primitive(lambda _, element: PointerType(element.literal_value))
def stack(site: Site, *_: Any) -> Any:
    """`stack(count, "float32")`: memory of the task's own, until the function returns."""
    return site.reserve(ir.ArrayType(ELEMENTS[site.result.element], site.types[0].literal_value))


def scalar_type(source: Any, *_: Any) -> Any:
    return types.float32 if source.kind == "float32" else types.int64


@primitive(scalar_type, operator.getitem, [(PointerType, types.Integer)])
def read(site: Site, pointer: Any, index: Any) -> Any:
    builder, element = site.builder, site.types[0].element
    place = advance(site, pointer, index)
    if "int" in element:
        return builder.sext(builder.load(site.typed(place, ELEMENTS[element])), I64)
    held = builder.load(site.typed(place, ir.VectorType(ELEMENTS[element], 1)))
    return builder.extract_element(widen(site, held, element), I32(0))


@primitive(nothing, operator.setitem, [(PointerType, types.Integer, types.Number)])
def write(site: Site, pointer: Any, index: Any, value: Any) -> None:
    element = site.types[0].element
    if "int" in element:
        value = site.context.cast(site.builder, value, site.types[2], getattr(types, element))
    else:
        value = narrow(site, site.spread(2, value, VectorType("float32", 1)), element)
    site.builder.store(value, site.typed(advance(site, pointer, index), value.type))


@primitive(nothing)
def move(site: Site, target: Any, source: Any, count: Any) -> None:
    """Copy `count` elements, bit for bit. A count below one copies nothing."""
    size = site.context.get_abi_sizeof(ELEMENTS[site.types[0].element])
    cgutils.raw_memmove(
        site.builder, target, source, site.call("llvm.smax.i64", I64, count, I64(0)), size
    )


@primitive(lambda pointer, lanes, *_: VectorType(pointer.kind, lanes.literal_value))
def load(site: Site, pointer: Any, _: Any, count: Any = None, fill: Any = None) -> Any:
    """`load(pointer, lanes[, count[, fill]])` touches at most `count` elements."""
    builder, element, lanes = site.builder, site.types[0].element, site.result.lanes
    held = ir.VectorType(ELEMENTS[element], lanes)
    if count is not None:
        spare, whole = site.reserve(held), builder.block
        with builder.if_then(builder.icmp_signed("<", count, I64(lanes)), likely=False):
            rest = site.result.llvm(None) if fill is None else site.spread(3, fill, site.result)
            builder.store(narrow(site, rest, element), site.typed(spare, held), align=1)
            move(site, spare, pointer, count)
            part = builder.block
        source, pointer = pointer, builder.phi(ADDRESS)
        pointer.add_incoming(source, whole)
        pointer.add_incoming(spare, part)
    return widen(site, builder.load(site.typed(pointer, held), align=1), element)


@primitive(nothing)
def store(site: Site, pointer: Any, vector: Any, count: Any = None) -> None:
    """`store(pointer, vector[, count])` touches at most `count` elements."""
    builder, held = site.builder, narrow(site, vector, site.types[0].element)
    lanes = I64(held.type.count)
    with builder.if_else(builder.icmp_signed("<", count or lanes, lanes), False) as (part, whole):
        with whole:
            builder.store(held, site.typed(pointer, held.type), align=1)
        with part:
            builder.store(held, site.typed(spare := site.reserve(held.type), held.type), align=1)
            move(site, pointer, spare, count or lanes)


def unrolled(count: int, body: Function) -> Function:
    """A word that calls the inline `body(index, *arguments)` for each index, with no loop."""

    @primitive(nothing)
    def repeat(site: Site, *values: Any) -> None:
        typing = site.context.typing_context
        callee = typing.resolve_value_type(body)
        signature = callee.get_call_type(
            typing, (types.int64, *map(types.unliteral, site.types)), {}
        )
        for index in range(count):
            site.context.get_function(callee, signature)(site.builder, (I64(index), *values))

    return repeat


@primitive(nothing)
def forget(site: Site) -> None:
    """Make LLVM load values again from here on, rather than keep them in scarce registers."""
    site.builder.fence("seq_cst", "singlethread")


@primitive(nothing)
def prefetch(site: Site, pointer: Any) -> None:
    """Ask for a cache line early. This is only a hint, so any address is harmless."""
    site.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))
