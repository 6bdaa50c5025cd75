# Exported from notebooks/devices/01_devices.md; last synced as 043005e4febe.
"""Give memory back to the system, and keep its addresses."""

import ctypes
import mmap


def discard(address: int, size: int) -> None:
    """Zero a range of memory. The pages at its two ends may be shared, so only the others go."""
    head = min(-address % mmap.PAGESIZE, size)
    tail = (size - head) % mmap.PAGESIZE
    ctypes.memset(address, 0, head)
    ctypes.memset(address + size - tail, 0, tail)
    pages = ctypes.c_void_p(address + head), ctypes.c_size_t(size - head - tail)
    ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED)
