# Exported from notebooks/operators/04_pointers.md; last synced as 82a9162bf877.
"""What this CPU can do, and the shape of register tile that follows from it."""

from dataclasses import dataclass

import numba
from llvmlite import binding
from numba.core import codegen


@dataclass(frozen=True)
class Cpu:
    """`bf16_dot` and `int8_dot` are LLVM intrinsics that multiply the short numbers in each 32-bit
    lane and add them up. Where one is "", the same sum is spelled out in portable instructions.
    """

    name: str
    features: str
    lanes: int  # float32 values in a vector register
    registers: int
    bf16_dot: str | None = None  # None: widen to float32 instead
    int8_dot: str = ""
    int8_depth: int = 2  # how many products `int8_dot` adds into a lane
    int8_bias: int = 0  # what it needs added to the weights, to make them unsigned
    matrix_unit: bool = False

    @property
    def panel(self) -> int:
        """Columns of a tile of six rows that fills three quarters of the registers."""
        return self.lanes * self.registers // 8


def describe(name: str, features: str) -> Cpu:
    has = {flag[1:] for flag in features.split(",") if flag.startswith("+")}
    if "neon" in has:
        return Cpu(name, features, 4, 32)
    if "avx512bw" in has:
        amx = "amx-bf16" in has  # these cores run the bf16 dot product no faster than float32
        bf16 = "llvm.x86.avx512bf16.dpbf16ps.512" if "avx512bf16" in has and not amx else None
        if "avx512vnni" in has:
            return Cpu(name, features, 16, 32, bf16, "llvm.x86.avx512.vpdpbusd.512", 4, 128, amx)
        return Cpu(name, features, 16, 32, bf16, "llvm.x86.avx512.pmaddw.d.512")
    if "avxvnni" in has:
        return Cpu(name, features, 8, 16, None, "llvm.x86.avx512.vpdpbusd.256", 4, 128)
    if "avx2" in has:
        return Cpu(name, features, 8, 16, None, "llvm.x86.avx2.pmadd.wd")
    return Cpu(name, features, 4, 16)


def detect() -> Cpu:
    """The CPU that numba compiles for: this one, unless NUMBA_CPU_NAME says `generic`."""
    settings = vars(numba.config)
    features = settings["CPU_FEATURES"]
    if features is None:
        features = codegen.get_host_cpu_features()
    return describe(settings["CPU_NAME"] or binding.get_host_cpu_name(), features)


CPU = detect()
