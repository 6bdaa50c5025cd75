# Exported from notebooks/devices/01_devices.md; last synced as b8af537163cc.
"""An Ascend card, through torch_npu. The emulator runs this same class."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch_npu

from ascend_ref import ops
from ascend_ref.device.acl_graph import AclGraph, borrow
from ascend_ref.device.base import Device, Graph, Storages
from ascend_ref.device.choice import DeviceError
from ascend_ref.host.launch import invariant


class NpuDevice(Device):
    type = "npu"
    dispatch_key = "PrivateUse1"
    collectives = "hccl"
    dtypes = (torch.bfloat16, torch.float16)
    pins_memory = True
    profiler = torch_npu.profiler
    graph_tokens = 256
    row_cost = 0.01  # an estimate: a card computes 100 rows or more in the time of one read

    def __init__(
        self, label: str, rehearsal: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> None:
        """`rehearsal` surrounds a pass that is run only to see how much memory it takes."""
        self.label, self.rehearsal = label, rehearsal

    def activate(self, index: int) -> None:
        if index >= (cards := torch_npu.npu.device_count()):
            raise DeviceError(
                f"A rank needs card {index}, but this process sees {cards}. Use fewer ranks on "
                "this machine, or name more cards in ASCEND_RT_VISIBLE_DEVICES"
            )
        torch_npu.npu.set_device(index)
        if invariant():  # before the first launch, as Huawei asks
            torch_npu.npu.set_deterministic_level(2)
        torch_npu.npu.config.allow_internal_format = True  # or a cast to NZ does nothing
        self.pool = torch_npu.npu.graph_pool_handle()
        self.stream = torch_npu.npu.current_stream()  # asking costs as much as a launch
        self.capture_stream, self.update_stream = torch_npu.npu.Stream(), torch_npu.npu.Stream()

    def mark(self) -> Callable[[], None]:
        event = torch_npu.npu.Event()
        event.record(self.stream)
        return lambda: event.synchronize()

    def pack(self, weight: torch.Tensor, *, also_table: bool) -> torch.Tensor:
        plain = also_table or weight.dtype == torch.float32  # no graph holds a float32 NZ product
        return weight if plain else ops.npu_format_cast(weight, ops.NZ)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device="npu")

    def peak_bytes(self, forward: Callable[[], object]) -> int:
        with self.rehearsal():
            return self.tower_bytes(forward)

    def tower_bytes(self, encode: Callable[[], object]) -> int:
        torch_npu.npu.reset_peak_memory_stats()
        before = torch_npu.npu.memory_allocated()
        encode()
        return int(torch_npu.npu.max_memory_allocated() - before)

    def spare_bytes(self, utilization: float) -> int:
        torch_npu.npu.empty_cache()
        free, total = torch_npu.npu.mem_get_info()
        # Leave the share that was not given to us free, whoever else is on the card.
        ours = torch_npu.npu.memory_reserved()
        return int(min(total * utilization - ours, free * utilization))

    @contextmanager
    def capturing(self) -> Iterator[None]:
        torch_npu.npu.synchronize()
        with torch_npu.npu.stream(self.capture_stream):  # the default stream cannot capture
            yield
        torch_npu.npu.synchronize()

    def graph(self) -> Graph:
        return AclGraph(self.pool, self.stream, self.update_stream)

    def borrow(self, tensor: torch.Tensor) -> torch.Tensor:
        return borrow(tensor)

    def overwrite(self, weight: torch.Tensor, values: torch.Tensor) -> None:
        if not weight.is_cpu and torch_npu.get_npu_format(weight) == ops.NZ:
            values = ops.npu_format_cast(values.contiguous().to("npu"), ops.NZ)
        weight.copy_(values)

    def release(self, kept: Storages, dropped: Storages) -> Callable[[], None]:
        away = [(storage, storage.nbytes(), download(storage)) for storage in kept]
        away += [(storage, storage.nbytes(), torch.empty(0)) for storage in dropped]
        for storage, *_ in away:
            exchange(storage, self.zeros((0,), torch.uint8))

        def restore() -> None:
            while away:  # if the card is still full, a later call goes on from here
                storage, size, copy = away[-1]
                exchange(storage, copy.to("npu") if len(copy) else self.zeros((size,), torch.uint8))
                away.pop()

        return restore

    def trim(self) -> None:
        self.pool = torch_npu.npu.graph_pool_handle()
        torch_npu.npu.empty_cache()

    def trace_writer(self, folder: str, name: str, gzip: bool) -> Any:
        return self.profiler.tensorboard_trace_handler(folder, name)  # a folder, never zipped


def exchange(storage: torch.UntypedStorage, other: torch.Tensor) -> None:
    torch_npu.npu.synchronize()  # a launch that is still queued may not have read its addresses
    storage._swap_data_ptr_(other.untyped_storage())  # type: ignore[attr-defined]


def download(storage: torch.UntypedStorage) -> torch.Tensor:
    exchange(storage, raw := torch.empty(storage.nbytes(), dtype=torch.uint8, device="npu"))
    try:
        return raw.cpu()
    finally:
        exchange(storage, raw)
