"""The contenders' side of the harness. Each module here runs in its contender's environment."""

import sys
import time
from collections.abc import Callable
from importlib import metadata
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.workloads import Workload

Measure = Callable[[Workload], dict[str, float]]


def timed(run: Callable[[Workload], None]) -> Measure:
    """Time `run`, after a short untimed run that wakes its threads and compiles its kernels."""

    def measure(workload: Workload) -> dict[str, float]:
        run(workload.shortened())
        began = time.perf_counter()
        run(workload)
        return {"rate": workload.counted_tokens / (time.perf_counter() - began)}

    return measure


def work(start: Callable[..., Measure], *packages: str) -> None:
    """Start with the options that the harness sends, then measure each workload that follows."""
    connection: Connection[Any, Any] = Connection(int(sys.argv[1]))
    measure = start(**connection.recv())
    connection.send({package: metadata.version(package) for package in packages})
    while True:
        connection.send(measure(connection.recv()))
