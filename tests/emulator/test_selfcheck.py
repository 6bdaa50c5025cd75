"""`ascend-ref selfcheck` passes sound devices and catches wrong kernels."""

import os
import re
import subprocess
import sys

import pytest

from ascend_ref import ops, selfcheck
from ascend_ref.selfcheck.report import check_operators

# One process checks twice. The second time the fault is under torch_npu, where a card's would be.
SOUND_THEN_WRONG = """
from ascend_ref import cli
print("status", cli.main(["selfcheck"]))
from ascend_ref.emulator import numbers
sound = numbers.host_function
def host_function(overload):
    if "swiglu" not in overload.__name__:
        return sound(overload)
    return lambda x, *args: sound(overload)(x.roll(x.shape[-1] // 2, -1), *args)
numbers.host_function = host_function
print("status", cli.main(["selfcheck"]))
"""


@pytest.fixture(scope="module")
def reports():
    """The exit status and the failed rows of each run."""
    variables = os.environ | {"ASCEND_REF_DEVICE": "emulator"}
    command = [sys.executable, "-c", SOUND_THEN_WRONG]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [
        (int(status), dict(re.findall(r"^\| (.*?) +\| FAILED \| (.*?) *\|$", text, re.MULTILINE)))
        for text, status in re.findall(r"(.*?)^status (\d)$", done.stdout, re.DOTALL | re.MULTILINE)
    ]


@pytest.mark.thorough
def test_the_emulator_passes(reports):
    assert reports[0] == (0, {})


@pytest.mark.thorough
def test_a_wrong_kernel_fails_its_own_row_and_the_model(reports):
    status, failed = reports[1]
    assert (status, set(failed)) == (1, {"SwiGLU", "tiny model: eager", "tiny model: graph"})


def test_the_host_passes_and_every_operator_has_a_case(monkeypatch):
    monkeypatch.setitem(ops.OPERATORS, "npu_forgotten", ops.npu_swiglu)
    assert [row.name for row in check_operators("cpu") if not row.passed] == ["npu_forgotten"]


def test_a_kernel_that_raises_is_a_row(monkeypatch):
    def broken(*args):
        raise RuntimeError("call aclnnRmsNorm failed\nand a long story")

    monkeypatch.setattr(ops.npu_rms_norm, "host", broken)
    first, _, last = check_operators("cpu", "RMS norm")
    assert not first.passed and first.detail.endswith("call aclnnRmsNorm failed")
    assert last.passed


@pytest.mark.parametrize("device", ["npu", "gpu"])
def test_an_unusable_device_is_explained(device, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ | {"ASCEND_REF_DEVICE": device})
    os.environ.pop("ASCEND_HOME_PATH", None)
    assert selfcheck.main([]) == 2
    assert "ASCEND_REF_DEVICE" in capsys.readouterr().err
