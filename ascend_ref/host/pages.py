# Exported from notebooks/operators/08_packing.md; last synced as 1d055123d7be.
"""Memory on huge pages, for what is read from end to end at every step."""

import mmap
from contextlib import suppress
from threading import Lock

import torch
from torch import Tensor

STRETCH = 32 << 20


def huge_pages(size: int) -> mmap.mmap:
    """Zeros that cost nothing until they are written."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # the kernel may be built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


class Arena:
    def __init__(self) -> None:
        self.pages, self.used, self.lock = huge_pages(STRETCH), 0, Lock()

    def keep(self, tensor: Tensor) -> Tensor:
        """A contiguous copy, placed after the last one."""
        with self.lock:
            if self.used + tensor.nbytes > len(self.pages):
                self.pages, self.used = huge_pages(max(STRETCH, tensor.nbytes)), 0
            home = torch.frombuffer(
                self.pages, dtype=tensor.dtype, count=tensor.numel(), offset=self.used
            )
            self.used += -(-tensor.nbytes // 64) * 64
        return home.view(tensor.shape).copy_(tensor)


WEIGHTS = Arena()
