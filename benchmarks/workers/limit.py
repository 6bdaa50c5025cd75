"""The rate at which this machine could run a bf16 model if nothing else cost any time.

A step can be no faster than one read of the weights, nor than its arithmetic at the best rate that
any matrix library here reaches, ours included. Both are measured afresh for each sample.
"""

import json
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import numba
import numpy as np
import torch

from ascend_ref import ops
from benchmarks.models import stored
from benchmarks.workers import Measure, work
from benchmarks.workloads import Workload

SIDE = 1024  # of the square matrices that are multiplied


@dataclass(frozen=True)
class Cost:
    """A Llama's sizes: two kinds of weights, and the width of all its layers' attention."""

    layer_weights: int
    head_weights: int
    attention_width: int

    @classmethod
    def of(cls, config: dict[str, int]) -> "Cost":
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
        layer = hidden * (2 * hidden + 2 * keys + 3 * config["intermediate_size"])
        return cls(layers * layer, hidden * config["vocab_size"], layers * hidden)

    def operations(self, cached: int, new: int) -> int:
        """For one sequence in one step: two for each weight, four for each query and key."""
        pairs = new * cached + new * (new + 1) // 2
        return 2 * (new * self.layer_weights + self.head_weights) + 4 * pairs * self.attention_width

    def seconds(self, workload: Workload, read_seconds: float, operation_rate: float) -> float:
        steps = [] if workload.decoding else [(0, workload.prompt_tokens)]
        steps += [(workload.prompt_tokens + step, 1) for step in range(workload.new_tokens - 1)]
        computing = (workload.batch * self.operations(*step) / operation_rate for step in steps)
        return sum(max(seconds, read_seconds) for seconds in computing)


@numba.njit(parallel=True)
def read(words):
    """Several streams to a core, which keep more reads in flight than one does."""
    total = 0
    for index in numba.prange(words.shape[1]):
        total += words[0, index] + words[1, index] + words[2, index] + words[3, index]
    return total


def fastest(function: Callable[[], object], repeat: int) -> float:
    time.sleep(0.15)  # for the last library's threads to stop spinning
    return min(timeit.repeat(function, number=1, repeat=repeat))


def start(model: str) -> Measure:
    cost = Cost.of(json.loads(stored(model, "config.json").read_text()))
    words = np.ones((4, 2 * (cost.layer_weights + cost.head_weights) // 32), np.int64)
    read(words)
    matrix = torch.randn(SIDE, SIDE)
    array, half, blocked = matrix.numpy(), matrix.bfloat16(), matrix.to_mkldnn()
    packed = ops.npu_format_cast(half, ops.NZ)
    products = [
        lambda: ops.linear(half, packed),
        lambda: array @ array,
        lambda: matrix @ matrix,
        lambda: torch.nn.functional.linear(blocked, blocked),
        lambda: torch.nn.functional.linear(half, half),
    ]
    products.sort(key=lambda product: fastest(product, 3))

    def measure(workload: Workload) -> dict[str, float]:
        read_seconds = fastest(lambda: read(words), 5)
        rate = 2 * SIDE**3 / min(fastest(product, 8) for product in products[:2])
        return {
            "rate": workload.counted_tokens / cost.seconds(workload, read_seconds, rate),
            "read_ms": 1000 * read_seconds,
            "gflops": rate / 1e9,
        }

    return measure


if __name__ == "__main__":
    work(start, "numpy", "torch")
