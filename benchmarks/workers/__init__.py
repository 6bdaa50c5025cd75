"""The contenders' side of the harness. Each module here runs in its contender's environment."""

import os
import re
import sys
import time
from collections.abc import Callable
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.workloads import Workload

Measure = Callable[[Workload], dict[str, float]]
Run = Callable[[Workload], float | None]  # may return the time at which its clock should start
BRIEF = 0.2  # seconds. A shorter run of embeddings is repeated


def timed(run: Run) -> Measure:
    """Time `run`, after a short untimed run that wakes its threads and compiles its kernels."""

    def measure(workload: Workload) -> dict[str, float]:
        run(workload.shortened())
        seconds, runs = 0.0, 0
        while not runs or (seconds < BRIEF and not workload.new_tokens):
            began = time.perf_counter()
            began = run(workload) or began
            seconds, runs = seconds + time.perf_counter() - began, runs + 1
        (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return {"rate": runs * workload.counted_tokens / seconds, "peak_mb": int(peak) / 1024}

    return measure


def pictures(count: int) -> list[Any]:
    """New ones each time, so that no cache has seen them."""
    from PIL import Image

    return [Image.frombytes("RGB", (224, 224), os.urandom(224 * 224 * 3)) for _ in range(count)]


def work(start: Callable[..., Measure], *packages: str) -> None:
    """Start with the options that the harness sends, then measure each workload that follows."""
    connection: Connection[Any, Any] = Connection(int(sys.argv[1]))
    measure = start(**connection.recv())
    connection.send({package: metadata.version(package) for package in packages})
    while True:
        connection.send(measure(connection.recv()))
