# Exported from notebooks/devices/01_devices.md; last synced as dfe8d1024823.
"""The CPU, made to behave like a card."""

import ctypes
import math
import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch

from ascend_ref import ops
from ascend_ref.device.base import Device, Graph, Storages
from ascend_ref.host.cpu import CPU
from ascend_ref.host.discard import discard
from ascend_ref.host.graph import HostGraph, Pool
from ascend_ref.host.packing import PackedWeight
from ascend_ref.host.pages import huge_pages

MODEST_CACHE_BYTES = 2 << 30
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def dismiss_threads() -> None:
    """End torch's idle OpenMP threads, or a forked child would wait for them for ever."""
    ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(1)


class RecordedCalls:
    def __init__(self, pool: Pool) -> None:
        self.graph, self.pool = HostGraph(), pool

    def begin(self) -> None:
        self.graph.capture_begin(self.pool)

    def end(self) -> None:
        self.graph.capture_end()

    def attend(self, *args: Any, **kwargs: Any) -> None:
        ops.npu_fused_infer_attention_score_out(*args, **kwargs)

    def replay(self, query_ends: list[int], kv_lengths: list[int]) -> None:
        self.graph.update(actual_seq_lengths=query_ends, actual_seq_lengths_kv=kv_lengths)
        self.graph.replay()


class HostDevice(Device):
    type = "cpu"
    dispatch_key = "CPU"
    collectives = "gloo"
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    pins_memory = False
    profiler = torch.profiler
    graph_tokens = 128
    row_cost = 1.6 / CPU.lanes / (2 if CPU.bf16_dot else 1)  # 0.2 with AVX2

    def __init__(self, label: str) -> None:
        self.label, self.pool = label, Pool()
        os.register_at_fork(before=dismiss_threads)

    def activate(self, index: int) -> None:
        """Have malloc keep freed activations, or each layer would fault their pages in again."""
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 256 << 20)

    def share(self, ranks: int) -> None:
        from vllm.utils.torch_utils import available_cpu_count

        super().share(ranks)
        if ranks > 1:  # threads spin while they wait, so more than one to a core is ruinous
            cores = max(available_cpu_count() // ranks, 1)
            torch.set_num_threads(min(torch.get_num_threads(), cores))

    def mark(self) -> Callable[[], None]:
        return lambda: None  # a launch returns when its work is done

    def pack(self, weight: torch.Tensor, *, also_table: bool) -> torch.Tensor:
        return ops.npu_format_cast(weight, ops.NZ)

    def capturing(self) -> AbstractContextManager[object]:
        return nullcontext()

    def graph(self) -> Graph:
        return RecordedCalls(self.pool)

    def borrow(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        pages = huge_pages(math.prod(shape) * dtype.itemsize)
        return torch.frombuffer(pages, dtype=dtype).view(shape)

    def peak_bytes(self, forward: Callable[[], object]) -> int:
        # Recording allocates all that running would, and computes nothing.
        recording = RecordedCalls(Pool())
        recording.begin()
        try:
            forward()
        finally:
            recording.end()
        return recording.pool.nbytes

    def spare_bytes(self, utilization: float) -> int:
        from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit

        machine, ours = psutil.virtual_memory(), psutil.Process().memory_info().rss
        total = min(machine.total, get_cgroup_memory_limit() or machine.total)
        return int(min(total * utilization - ours * self.ranks, machine.available)) // self.ranks

    def default_cache_bytes(self, spare: int, one_request: int) -> int:
        return min(spare, max(one_request, min(spare // 4, MODEST_CACHE_BYTES)))

    def storage(self, tensor: torch.Tensor) -> torch.UntypedStorage:
        return (tensor.panels if isinstance(tensor, PackedWeight) else tensor).untyped_storage()

    def release(self, kept: Storages, dropped: Storages) -> Callable[[], None]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        file.writelines(map(contents, kept))
        file.flush()  # a full disk must show before anything is lost
        for storage in kept + dropped:
            discard(storage.data_ptr(), storage.nbytes())

        def restore() -> None:
            with file:
                file.seek(0)
                for storage in kept:
                    file.readinto(contents(storage))

        return restore

    def trim(self) -> None:
        self.pool = Pool()
        ctypes.CDLL(None).malloc_trim(0)


def contents(storage: torch.UntypedStorage) -> "ctypes.Array[ctypes.c_char]":
    return (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
