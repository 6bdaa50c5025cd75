# Exported from notebooks/features/02_lora.md; last synced as a1f69750c169.
"""Choose a bank for each step, and tell the device which adapter each token uses."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from ascend_ref import ops
from ascend_ref.device.base import Device
from ascend_ref.device.transfer import Staged, Transfer
from ascend_ref.lora.bank import Adapter, Bank, bank_widths
from ascend_ref.lora.layers import AdaptedMethod, Site, find_sites
from ascend_ref.parallel.ranks import gather
from ascend_ref.requests import Share

PATIENCE = 32  # steps on a bank that is too wide cost about as much as filling a narrower one


class Routes(NamedTuple):
    """Contexts in which the model applies a step's adapters."""

    tokens: Callable[[], AbstractContextManager[None]] = nullcontext  # around the forward pass
    rows: Callable[[], AbstractContextManager[None]] = nullcontext  # around the output head


class Router:
    def __init__(self, config: VllmConfig, device: Device, model: nn.Module) -> None:
        self.sites = list(find_sites(model, config.lora_config)) if config.lora_config else []
        enabled = [site for site in self.sites if site.enabled]
        if config.lora_config and not any(gather(bool(enabled))):
            raise ValueError("lora_target_modules names no layer of this model")
        for site in enabled:
            site.layer.quant_method = AdaptedMethod(site, self.update)

        dtype = cast(torch.dtype, config.model_config.dtype)
        # Padding may fill one block beyond the real tokens.
        tokens = config.scheduler_config.max_num_batched_tokens + config.cache_config.block_size
        tokens = max([tokens, *(config.compilation_config.cudagraph_capture_sizes or ())])
        self.new_bank = partial(Bank, sites=enabled, tokens=tokens, dtype=dtype, device=device)
        self.banks = [self.new_bank(width) for width in bank_widths(config.lora_config)]
        self.serving: dict[str, Adapter] = {}  # by request
        self.active: Bank | None = None
        self.wasteful_steps = 0

    def update(self, site: Site, x: Tensor, y: Tensor) -> None:
        if self.active:
            self.active.update(site, x, y)

    @contextmanager
    def applying(self, bank: Bank | None, seats: Staged | None = None) -> Iterator[None]:
        """Run the model with `bank`, where row i of its input uses the adapter in `seats[i]`."""
        if bank and seats:
            mask = ops.embedding(seats(), bank.patterns)
            bank.mask[: len(mask)].copy_(mask)
        self.active = bank
        try:
            yield
        finally:
            self.active = None

    def choose(self, shares: list[Share]) -> Bank | None:
        """A bank that holds every adapter of this step, or None if the step uses none."""
        if not self.serving:
            return None
        used = dict.fromkeys(self.serving.get(share.request.id) for share in shares)
        wanted = [adapter for adapter in used if adapter]
        if not wanted:
            return None
        width = sum(adapter.rank for adapter in wanted)
        if width > self.banks[-1].width:
            self.banks.append(self.new_bank(width))
        narrowest = next(bank for bank in self.banks if bank.width >= width)
        holder = next((bank for bank in self.banks if bank.seats.keys() >= set(wanted)), None)
        self.wasteful_steps = 0 if holder is narrowest else self.wasteful_steps + 1
        if holder and self.wasteful_steps <= PATIENCE:
            return holder
        narrowest.fill(wanted)
        return narrowest

    def route(
        self, bank: Bank | None, shares: list[Share], size: int, transfer: Transfer
    ) -> Routes:
        """Stage the seats of a step of `size` tokens. Its padding has no adapter."""
        if bank is None:
            return Routes()
        adapters = [self.serving.get(share.request.id) for share in shares]
        seats = np.array([bank.seats[adapter] if adapter else 0 for adapter in adapters] + [0])
        lengths = [share.end - share.start for share in shares]
        tokens = transfer.stage(seats.repeat([*lengths, size - sum(lengths)]))
        counts = [share.rows for share in shares]
        # In a decoding step every token is a row, and the mask is already the right one.
        rows = None if counts == lengths else transfer.stage(seats.repeat([*counts, 0]))
        return Routes(partial(self.applying, bank, tokens), partial(self.applying, bank, rows))
