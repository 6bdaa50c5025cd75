# Exported from notebooks/features/02_lora.md; last synced as 61c84adbb9f8.
"""Adapters stacked side by side on the device, so that one product serves them all."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor
from vllm.config.lora import LoRAConfig

from ascend_ref import ops
from ascend_ref.device.base import Device
from ascend_ref.lora.layers import Site


@dataclass(frozen=True)
class Adapter:
    digest: bytes
    rank: int  # the largest of any module
    factors: dict[str, tuple[Tensor, Tensor]] = field(compare=False)  # A and scaled B, on the CPU


class Bank:
    def __init__(
        self, width: int, sites: Sequence[Site], tokens: int, dtype: torch.dtype, device: Device
    ) -> None:
        def matrix(rows: int, columns: int) -> Tensor:
            # Like a table, it is written to later, so a card keeps it in the ordinary format.
            zeros = torch.zeros(rows, columns, dtype=dtype, device=device.type)
            return device.pack(zeros, also_table=True)

        self.width, self.dtype, self.device = width, dtype, device
        self.down = {
            site: matrix(len(site.inputs.own), width)
            if site.is_table
            else matrix(len(site.parts) * width, len(site.inputs.own))
            for site in sites
        }
        self.up = {
            site: [matrix(len(part.own), width) for part in site.parts.values()] for site in sites
        }
        self.mask = torch.zeros(tokens, width, dtype=dtype, device=device.type)
        self.seats: dict[Adapter, int] = {}  # each adapter's row of `patterns`. Row 0 is nobody's
        self.patterns = torch.zeros(1, width, dtype=dtype, device=device.type)

    def update(self, site: Site, x: Tensor, y: Tensor) -> None:
        """Add to each row of `y` the update of the adapter that `mask` picks for it."""
        low = (ops.embedding if site.is_table else ops.linear)(x, self.down[site])
        low, y, start = low.view(-1, len(site.parts), self.width), y.view(-1, y.shape[-1]), 0
        low.mul_(self.mask[: len(low), None])
        for part, up in zip(low.unbind(1), self.up[site], strict=True):
            ops.add_linear(y[:, start : (start := start + len(up))], part, up)

    def fill(self, wanted: Sequence[Adapter]) -> None:
        """Hold `wanted`, and as many of the present adapters as still fit."""
        adapters, room = [], self.width
        for adapter in dict.fromkeys([*wanted, *self.seats]):
            if adapter.rank <= room:
                adapters.append(adapter)
                room -= adapter.rank
        starts = list(accumulate((adapter.rank for adapter in adapters), initial=0))

        for site, down in self.down.items():
            all_a = torch.zeros(len(site.parts), self.width, len(site.inputs.own), dtype=self.dtype)
            for name, stacked_a, up in zip(site.parts, all_a, self.up[site], strict=True):
                stacked_b = torch.zeros(up.shape, dtype=self.dtype)
                for adapter, start in zip(adapters, starts, strict=False):
                    if name in adapter.factors:
                        a, b = adapter.factors[name]
                        stacked_a[start : start + len(a)] = a
                        stacked_b[:, start : start + len(a)] = b
                up.copy_(stacked_b)
            down.copy_(all_a[0].T.contiguous() if site.is_table else all_a.flatten(0, 1))

        self.seats = {adapter: seat for seat, adapter in enumerate(adapters, 1)}
        patterns = torch.zeros(len(adapters) + 1, self.width, dtype=self.dtype)
        for seat in self.seats.values():
            patterns[seat, starts[seat - 1] : starts[seat]] = 1
        self.patterns = patterns.to(self.device.type)


NARROWEST = 16  # the side of one tile of a card's matrix unit


def bank_widths(config: LoRAConfig | None) -> list[int]:
    if config is None:
        return []
    widths, most = [NARROWEST], config.max_loras * config.max_lora_rank
    while widths[-1] < most:
        widths.append(min(widths[-1] * (2 if config.specialize_active_lora else 4), most))
    return widths
