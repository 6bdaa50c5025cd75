# Exported from notebooks/devices/04_emulator.md; last synced as 01f70c1581ec.
"""Run torch_npu code without a card: Huawei's real wheel on placeholder CANN libraries.

    from ascend_ref import emulator

    emulator.start()
    import torch, torch_npu

    with emulator.count() as counts:
        print(torch.ones(2, device="npu") + 1)

Importing this package changes nothing and does not load torch.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ascend_ref.emulator.counts import Counts, Event
from ascend_ref.emulator.errors import EmulatorError

if TYPE_CHECKING:
    from ascend_ref.emulator.kernels import Interception

__all__ = ["Counts", "EmulatorError", "Event", "computing", "count", "start"]

_starting = threading.Lock()
_running: "Interception | None" = None


def start() -> None:
    """Make `import torch_npu` and `npu` tensors work, for the rest of this process.

    The first call on a machine fetches torch_npu and compiles the placeholders. No call touches
    the device, so the process may still fork.
    """
    global _running
    with _starting:
        if _running is not None:
            return
        from ascend_ref.emulator.loader import load

        library = load()  # first, because it decides how torch is imported
        from ascend_ref.emulator.card import Card
        from ascend_ref.emulator.graphs import patch_graphs
        from ascend_ref.emulator.hccl import Hccl
        from ascend_ref.emulator.kernels import Interception

        card = Card(library)
        Hccl(card).connect()
        patch_graphs(card)
        _running = Interception(card)
        _running.switch(True)


def _started() -> "Interception":
    if _running is None:
        raise EmulatorError(
            "The emulator is not running in this process. Call emulator.start() first. vLLM's "
            "engine has a process of its own unless VLLM_ENABLE_V1_MULTIPROCESSING=0."
        )
    return _running


@contextmanager
def count() -> Iterator[Counts]:
    """Collect the launches, graph updates, replays, copies and waits of all threads."""
    card, counts = _started().card, Counts()
    card.counters.append(counts)
    card.connect()
    try:
        yield counts
    finally:
        card.counters = [other for other in card.counters if other is not counts]
        card.connect()


@contextmanager
def computing(enabled: bool) -> Iterator[None]:
    """With False, run torch_npu alone, to time its launches. Every download then reads zeros."""
    running = _started()
    before = running.card.computing
    running.switch(enabled)
    try:
        yield
    finally:
        running.switch(before)
