# Exported from notebooks/devices/07_selfcheck.md; last synced as aeec537ef58c.
"""The rows of the self-check, and the facts that a bug report needs beside them."""

import platform
from collections.abc import Iterator
from importlib.metadata import version
from itertools import chain

import torch

from ascend_ref import ops
from ascend_ref.device.base import Device
from ascend_ref.selfcheck.cases import DOUBTS, ORDINARY
from ascend_ref.selfcheck.comparison import Row, compare
from ascend_ref.selfcheck.model import check_model


def describe(device: Device) -> str:
    """The device and the software under it."""
    parts = [f"{name} {version(name)}" for name in ("ascend_ref", "vllm", "torch")]
    if device.type == "npu":
        import torch_npu
        from torch_npu.npu.utils import get_cann_version

        parts += [f"torch_npu {torch_npu.__version__}", f"CANN {get_cann_version() or 'unknown'}"]
        parts.append(torch.get_device_module("npu").get_device_name())
    parts += [f"Python {platform.python_version()}", platform.machine()]
    return f"Checking {device.label}.\n{', '.join(parts)}"


def check_operators(device: str, only: str = "") -> Iterator[Row]:
    """A row for each case whose name contains `only`. An operator with no case is a failure."""
    called: set[str] = set()
    marked = {f"(?) {name}": program for name, program in DOUBTS.items()}
    passed = True
    for name, program in (marked | ORDINARY).items():
        if only in name:
            row = compare(name, program, device, called)
            passed &= row.passed
            yield row
    if passed and not only:  # a case that failed may not have reached its last operator
        yield from (
            Row(name, False, "it has no case") for name in ops.OPERATORS if name not in called
        )


def table_line(name: str, verdict: str, detail: str) -> str:
    """One row of a Markdown table that also lines up in a terminal."""
    return f"| {name:<49} | {verdict:<6} | {detail.replace('|', '/'):<32} |"


def print_report(device: Device, only: str) -> list[Row]:
    print(describe(device), "", table_line("Check", "Result", "Detail"), sep="\n")
    print(table_line("-" * 49, "-" * 6, "-" * 32))
    rows = []
    for row in chain(check_operators(device.type, only), check_model(only)):
        rows.append(row)
        print(table_line(row.name, "ok" if row.passed else "FAILED", row.detail), flush=True)
    passed = sum(row.passed for row in rows)
    print(f"\n{passed} of {len(rows)} passed. (?) marks what Huawei's pages leave in doubt.")
    return rows
