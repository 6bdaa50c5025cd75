"""Kernels on other CPUs' routes, and the cache of machine code. Each needs a fresh process."""

import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from ascend_ref.host import compiler
from ascend_ref.host.cpu import CPU
from ascend_ref.host.sampling import argmax_row

KERNEL_TESTS = str(Path(__file__).with_name("test_kernels.py"))
# Everything whose code depends on the width of a vector, in one dtype.
BY_WIDTH = "(bfloat16 and (linear or attention or embedding or weight_only)) or w8a8"


def python(code, **variables):
    command, root = [sys.executable, "-c", code], Path(__file__).parents[2]
    done = subprocess.run(
        command, env=os.environ | variables, cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


RUN_TESTS = f"import pytest; raise SystemExit(pytest.main([{KERNEL_TESTS!r}, '-k', {BY_WIDTH!r}]))"


def test_the_portable_route():
    check = "from ascend_ref.host.cpu import CPU; assert CPU.lanes == 4 and not CPU.int8_dot\n"
    python(check + RUN_TESTS, NUMBA_CPU_NAME="generic")


@pytest.mark.thorough
@pytest.mark.skipif("+avx2" not in CPU.features, reason="this CPU cannot run AVX2")
def test_the_avx2_route():
    check = "from ascend_ref.host.cpu import CPU; assert CPU.lanes == 8\n"
    python(check + RUN_TESTS, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c")


@pytest.mark.thorough
def test_the_widest_route():
    """AVX-512's tiles and layouts, with its dot products spelled out, run on any CPU."""
    widen = """
from dataclasses import replace
from ascend_ref.host import cpu
cpu.CPU = replace(cpu.CPU, lanes=16, registers=32, bf16_dot="", matrix_unit=True)
cpu.CPU = replace(cpu.CPU, int8_dot="", int8_depth=4, int8_bias=128)
"""
    python(widen + RUN_TESTS)


ASSEMBLE = """
import torch
from ascend_ref.host import compiler, tiles
for layout in (tiles.BFLOAT16, tiles.W8A8, tiles.FLOAT32):
    run = tiles.tile(layout, 6)
    def task(steps, x, weights, out):
        run(x, 4096, weights, 0, steps, out, False, weights, 64)
    module = compiler.translate(task, (torch.int32, layout.stored, getattr(torch, layout.sums)))
    print(compiler.target_machine().emit_assembly(module), "END")
"""
OTHER_CPUS = {
    "znver5": ("+avx512bw,+avx512bf16,+avx512vnni", "vdpbf16ps\t%zmm", "vpdpbusd\t%zmm"),
    "skylake-avx512": ("+avx512bw", "vfmadd231ps\t%zmm", "vpmaddwd\t%zmm"),
    "alderlake": ("+avx2,+avxvnni", "vfmadd231ps\t%ymm", "vpdpbusd\t%ymm"),
}


if platform.machine() == "x86_64":

    @pytest.mark.parametrize("name", OTHER_CPUS)
    def test_other_cpus_get_their_own_instructions(name):
        features, *instructions = OTHER_CPUS[name]
        assembly = python(ASSEMBLE, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
        assert all(instruction in assembly for instruction in instructions)
        # A tile whose rows were left in a loop has fewer, and keeps its sums in memory.
        assert assembly.split("END")[2].count("vfmadd") >= (24 if "512" in features else 12)


def test_the_cache_is_used_repaired_and_optional(tmp_path, monkeypatch):
    def code():
        return compiler.machine_code(argmax_row.function, None, (torch.float32, int, torch.int32))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    first = code()
    (file,) = tmp_path.glob("ascend_ref/kernels/*/*")
    written = file.stat().st_mtime_ns
    assert code() == first
    assert file.stat().st_mtime_ns == written

    file.write_bytes(file.read_bytes()[:200])
    assert code() == file.read_bytes()[32:]
    assert file.stat().st_size > 200

    with monkeypatch.context() as stranger:  # another user's file is neither run nor replaced
        stranger.setattr(os, "getuid", lambda: os.geteuid() + 1)
        file.write_bytes(planted := hashlib.sha256(b"planted").digest() + b"planted")
        assert code() != b"planted" and file.read_bytes() == planted

    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # not a folder, so nothing can be written
    assert code() == next(tmp_path.glob("temporary/*/kernels/*/*")).read_bytes()[32:]
    monkeypatch.setattr(tempfile, "tempdir", str(file))
    assert compiler.Compiled(code(), ()).address


def test_a_forked_child_runs_kernels_on_threads():
    python("""
import os, torch
from ascend_ref import ops
torch.set_num_threads(1)
x = torch.randn(64, 4096)
expected = ops.argmax(x).tolist()
if not os.fork():
    torch.set_num_threads(2)
    os._exit(ops.argmax(x).tolist() != expected)
assert os.wait()[1] == 0
""")
