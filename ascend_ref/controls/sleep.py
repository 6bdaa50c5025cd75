# Exported from notebooks/scaling/06_sleep.md; last synced as 567729bc40e3.
"""Lend a worker's memory to another program, and take it back."""

import gc
from collections.abc import Callable, Collection, Iterable

from torch import Tensor, UntypedStorage

from ascend_ref.device.base import Device

TAGS = ("weights", "kv_cache")


class Sleeper:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.memory: dict[str, list[Tensor]] = {tag: [] for tag in TAGS}
        self.asleep: dict[str, Callable[[], None]] = {}  # each tag, and what wakes it

    def storages(self, tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
        storages = (self.device.storage(t) for t in tensors if t.device.type == self.device.type)
        return {storage.data_ptr(): storage for storage in storages}

    def sleep(self, tag: str, dropped: Iterable[Tensor]) -> None:
        """Release a tag's memory. All of it is saved but `dropped`, and their other views."""
        if tag not in self.asleep:
            lost = self.storages(dropped)
            kept = [s for at, s in self.storages(self.memory[tag]).items() if at not in lost]
            self.asleep[tag] = self.device.release(kept, list(lost.values()))
            gc.collect()
            self.device.trim()

    def wake(self, tags: Collection[str]) -> None:
        for tag in TAGS:
            if tag in tags and tag in self.asleep:
                self.asleep[tag]()
                del self.asleep[tag]
