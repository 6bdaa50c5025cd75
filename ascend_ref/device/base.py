# Exported from notebooks/devices/01_devices.md; last synced as a429aefd9a6b.
"""What the layers and the runner need from a device, beyond its operators."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

Storages = list[torch.UntypedStorage]


class Graph(Protocol):
    """A recorded run of operator calls. Only its attention lengths can change afterwards."""

    def begin(self) -> None: ...
    def end(self) -> None: ...
    def attend(self, *args: Any, **kwargs: Any) -> None:
        """Record one call of attention's `.out` overload."""

    def replay(self, query_ends: list[int], kv_lengths: list[int]) -> None: ...


class Device(ABC):
    label: str  # for the log
    type: str  # of its torch tensors
    dispatch_key: str
    collectives: str
    dtypes: tuple[torch.dtype, ...]  # the first is the default
    pins_memory: bool
    profiler: Any  # a module with the interface of `torch.profiler`
    graph_tokens: int  # the largest step that is worth a graph
    row_cost: float  # what one more token adds to a step, where reading the weights costs 1
    ranks = 1  # on this machine

    @abstractmethod
    def activate(self, index: int) -> None:
        """Take the device. Only a worker does, since a process cannot fork afterwards."""

    def share(self, ranks: int) -> None:
        """This machine runs so many ranks. Each has a card to itself, but they divide a host."""
        self.ranks = ranks

    @abstractmethod
    def mark(self) -> Callable[[], None]:
        """Return a function that waits for all the work launched so far."""

    @abstractmethod
    def pack(self, weight: torch.Tensor, *, also_table: bool) -> torch.Tensor:
        """The weight in the layout that matrix products like. A table must stay indexable."""

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Memory for the KV cache."""

    @abstractmethod
    def peak_bytes(self, forward: Callable[[], object]) -> int:
        """The most memory that `forward` holds at once, beyond what was already in use."""

    def tower_bytes(self, encode: Callable[[], object]) -> int:
        """The same for a pass that must really compute, since its shapes depend on values.

        That takes a CPU many seconds, and the host's cache leaves most of the memory free anyway.
        """
        return 0

    @abstractmethod
    def spare_bytes(self, utilization: float) -> int:
        """What the engine may still take, if it is to own this share of the device."""

    def default_cache_bytes(self, spare: int, one_request: int) -> int:
        """How much of `spare` the KV cache takes when the user has named no share."""
        return spare

    def overwrite(self, weight: torch.Tensor, values: torch.Tensor) -> None:
        """Give a weight new values, at the same address and in the same layout."""
        weight.copy_(values)

    def storage(self, tensor: torch.Tensor) -> torch.UntypedStorage:
        """The memory behind a tensor, packed or not."""
        return tensor.untyped_storage()

    @abstractmethod
    def release(self, kept: Storages, dropped: Storages) -> Callable[[], None]:
        """Give up this memory. The function returned takes it back, with zeros in `dropped`.

        Addresses may change, so no graph that reads these storages may be replayed again.
        """

    @abstractmethod
    def trim(self) -> None:
        """Give back what nobody uses, including the pool of graphs that are gone."""

    def trace_writer(self, folder: str, name: str, gzip: bool) -> Any:
        """The profiler's `on_trace_ready`."""
        return self.profiler.tensorboard_trace_handler(folder, name, use_gzip=gzip)

    @abstractmethod
    def capturing(self) -> AbstractContextManager[object]:
        """The context in which graphs are recorded."""

    @abstractmethod
    def graph(self) -> Graph:
        """An empty graph. All of them share one memory pool."""

    @abstractmethod
    def borrow(self, tensor: torch.Tensor) -> torch.Tensor:
        """Name a graph's intermediate tensor without keeping its memory from the pool."""
