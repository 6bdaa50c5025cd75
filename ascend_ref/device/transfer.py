# Exported from notebooks/engine/07_runner.md; last synced as 0fde9cbee984.
"""One step's traffic between the host and the device: one upload, and one wait."""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import torch

from ascend_ref.device.base import Device

Staged = Callable[[], torch.Tensor]  # gives the device's copy, once the transfer is sent
ALIGNMENT = 8  # words


class Transfer:
    """Owns the pinned memory of its copies, so keep it until `wait` has returned."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.staged: list[tuple[int, npt.NDArray[np.int32]]] = []
        self.words = 0
        self.sequels: list[Transfer] = []
        self.wait: Callable[[], None] = lambda: None

    def stage(self, values: npt.ArrayLike, dtype: type[np.generic] = np.int32) -> Staged:
        """Add an array to the upload."""
        array = np.ascontiguousarray(values, dtype=dtype)
        start, words, shape = self.words, array.reshape(-1).view(np.int32), array.shape
        self.staged.append((start, words))
        self.words += -(-len(words) // ALIGNMENT) * ALIGNMENT
        stop = start + len(words)
        if dtype is np.int32 and len(shape) == 1:
            return lambda: self.uploaded[start:stop]
        return lambda: self.uploaded[start:stop].view(getattr(torch, array.dtype.name)).view(shape)

    def send(self) -> None:
        """Start the upload of everything staged, without waiting for it."""
        self.pinned = self.landing(self.words, dtype=torch.int32)
        target = self.pinned.numpy()
        for start, words in self.staged:
            target[start : start + len(words)] = words
        self.uploaded = self.pinned.to(self.device.type, non_blocking=True)

    def landing(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        """Memory that a download can reach without waiting."""
        return torch.empty(shape, dtype=dtype, pin_memory=self.device.pins_memory)

    def fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        """Start a download. Its result may be read only after `close` and `wait`."""
        return self.landing(*tensor.shape, dtype=tensor.dtype).copy_(tensor, non_blocking=True)

    def sequel(self) -> "Transfer":
        """A further upload, for what became known too late. It ends with this one."""
        self.sequels.append(Transfer(self.device))
        return self.sequels[-1]

    def close(self) -> None:
        """From here, `wait` covers this transfer and the work before it, but nothing later."""
        self.wait = self.device.mark()
