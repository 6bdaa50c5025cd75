# Exported from notebooks/operators/06_launches.md; last synced as 44b148c6978a.
"""From a Python function to machine code, once for each machine."""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import struct
import tempfile
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import binding, ir
from numba.core import types

from ascend_ref.cache import own_folders
from ascend_ref.host.cpu import CPU
from ascend_ref.host.simd import ADDRESS, I32, I64, OPTIONS, Function, PointerType

SCALARS = {float: types.float64, type(None): types.none}  # any other is an integer


def target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    if "+f16c" not in CPU.features:  # on such an x86, LLVM converts float16 by calling these
        with contextlib.suppress(OSError, AttributeError):
            for name in ("__extendhfsf2", "__truncsfhf2"):
                helper = ctypes.CDLL("libgcc_s.so.1")[name]
                binding.add_symbol(name, ctypes.cast(helper, ctypes.c_void_p).value)
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(CPU.name, CPU.features, opt=3, jit=True)


def translate(function: Function, kinds: tuple[Any, ...]) -> Any:
    """An LLVM module whose `entry(row, task)` calls the function with the row's arguments.

    A kind is a torch dtype, for a pointer, or the type of a Python scalar.
    """
    given = [
        PointerType(str(kind).removeprefix("torch."))
        if isinstance(kind, torch.dtype)
        else SCALARS.get(kind, types.int64)
        for kind in kinds
    ]
    compiled = numba.njit((types.int64, *given), no_cpython_wrapper=True, **OPTIONS)(function)
    ((signature, result),) = compiled.overloads.items()

    wrapper = ir.Module()
    entry = ir.Function(wrapper, ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64]), "entry")
    builder, (row, task) = ir.IRBuilder(entry.append_basic_block()), entry.args
    values = [builder.alloca(ADDRESS), builder.alloca(ADDRESS), task]  # numba's result and error
    for position, kind in enumerate(given):
        held = {types.int64: I64, types.float64: ir.DoubleType()}.get(kind, ADDRESS)
        place = builder.gep(row, [I64(position)])
        values.append(builder.load(builder.bitcast(place, held.as_pointer())))
    kind = ir.FunctionType(I32, [value.type for value in values])
    builder.call(ir.Function(wrapper, kind, result.fndesc.llvm_func_name), values)
    builder.ret_void()

    module = binding.parse_assembly(compiled.inspect_llvm(signature))
    wrapper.triple, wrapper.data_layout = module.triple, module.data_layout
    module.link_in(binding.parse_assembly(str(wrapper)))
    return module


@functools.cache
def fingerprint(module: str) -> str:
    """A name for all that a module's machine code depends on: the CPU, LLVM and the sources."""
    source = (Path(__file__).parent / f"{module.rpartition('.')[2]}.py").read_text("utf-8")
    imported = re.findall(r"^from (ascend_ref\.host\.\w+) import", source, re.MULTILINE)
    parts = CPU, numba.__version__, binding.llvm_version_info, source, *map(fingerprint, imported)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def machine_code(function: Function, variant: object, kinds: tuple[Any, ...]) -> bytes:
    """Read the code from the user's cache. If it is absent or damaged, compile it."""
    if not function.__module__.startswith(f"{__package__}."):  # a fingerprint covers no others
        return bytes(target_machine().emit_object(translate(function, kinds)))
    name = hashlib.sha256(f"{function.__qualname__} {variant} {kinds}".encode()).hexdigest()
    file_name = Path("kernels", fingerprint(function.__module__), name)
    for folder in own_folders():
        with contextlib.suppress(OSError):
            stored = (folder / file_name).read_bytes()
            if hashlib.sha256(stored[32:]).digest() == stored[:32]:
                return stored[32:]
    code: bytes = target_machine().emit_object(translate(function, kinds))
    for path in (folder / file_name for folder in own_folders()):
        with contextlib.suppress(OSError):  # with nowhere to write, each start compiles
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(hashlib.sha256(code).digest() + code)
            os.replace(file.name, path)
            break
    return code


class Compiled:
    """A kernel for one choice of argument types, loaded into this process."""

    def __init__(self, code: bytes, kinds: tuple[Any, ...]) -> None:
        self.engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())
        self.engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self.engine.finalize_object()
        self.address: int = self.engine.get_function_address("entry")
        self.record = struct.Struct("qqq" + "".join("d" if k is float else "q" for k in kinds))


class Kernel(dict[tuple[Any, ...], Compiled]):
    """A function of `(task, *arguments)`, compiled when each choice of types is first needed.

    `variant` tells apart the kernels that one factory makes from different constants.
    """

    def __init__(self, function: Function, variant: object = None) -> None:
        self.function, self.variant = function, variant

    def __missing__(self, kinds: tuple[Any, ...]) -> Compiled:
        code = machine_code(self.function, self.variant, kinds)
        return self.setdefault(kinds, Compiled(code, kinds))
