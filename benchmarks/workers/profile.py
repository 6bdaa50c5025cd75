"""Where our engine's time goes: in which kernels, and how much outside any."""

import gc
import struct
import time
from collections import Counter
from typing import Any

from ascend_ref.host import graph, launch
from ascend_ref.host.compiler import Kernel
from benchmarks.workers import Measure, engine, work
from benchmarks.workloads import Workload

KINDS = {"products": "products", "experts": "products", "attention": "attention"}  # by module


class Stopwatch:
    """Stands in for the function that runs records. With `split`, it runs them one by one."""

    def __init__(self) -> None:
        self.run, self.split = launch.runner(), False
        self.seconds: Counter[int] = Counter()  # by the kernel's address

    def __call__(self, records: bytes, count: int) -> None:
        at = 0
        for _ in range(count if self.split else 1):
            address, _, length = struct.unpack_from("qqq", records, at)
            piece = records[at : (at := at + 8 * (3 + length))] if self.split else records
            began = time.perf_counter()
            self.run(piece, 1 if self.split else count)
            self.seconds[address] += time.perf_counter() - began


def start(**options: Any) -> Measure:
    watch = Stopwatch()
    launch.runner = graph.runner = lambda: watch
    run = engine.generator(**options)

    def measure(workload: Workload) -> dict[str, float]:
        """One pass finds the share of all kernels. A second, slower one divides that share."""
        run(workload.shortened())
        watch.split, watch.seconds, began = False, Counter(), time.perf_counter()
        run(workload)
        whole = time.perf_counter() - began
        native = watch.seconds.total() / whole
        watch.split, watch.seconds = True, Counter()
        run(workload)
        shares = dict.fromkeys(["products", "attention", "kernels"], 0.0)
        gc.unfreeze()  # vLLM hides the objects that exist at its start
        for kernel in [each for each in gc.get_objects() if type(each) is Kernel]:
            kind = KINDS.get(kernel.function.__module__.rpartition(".")[2], "kernels")
            seconds = sum(watch.seconds[compiled.address] for compiled in kernel.values())
            shares[kind] += native * seconds / watch.seconds.total()
        gc.freeze()
        return {"rate": workload.counted_tokens / whole, **shares, "python": 1 - native}

    return measure


if __name__ == "__main__":
    work(start, "vllm", "torch")
