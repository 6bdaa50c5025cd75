# Exported from notebooks/models/05_images.md; last synced as a1b0482c3dbd.
"""Rotary embedding in which each frequency follows one of several positions."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.rotary_embedding import mrope

from ascend_ref.layers.fused import rotary_embedding


@mrope.MRotaryEmbedding.register_oot
class GridRope(mrope.MRotaryEmbedding):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sections = self.mrope_section or [self.rotary_dim // 2]
        axes = torch.arange(len(sections), device="cpu")
        owner = axes.repeat_interleave(torch.tensor(sections, device="cpu"))
        if self.mrope_interleaved:
            owner = mrope.apply_interleaved_rope(axes[:, None].expand(-1, len(owner)), sections)
        self.owner = owner.repeat(2).to(self.cos_sin_cache.device)  # the axis of each column
        self.last: tuple[Tensor, ...] = ()  # positions, then their rows and table

    def forward_oot(self, positions: Tensor, query: Tensor, key: Tensor) -> Any:
        if positions.dim() == 1 or query.dim() != 2 or self.rotary_dim % 32:
            return self.forward_native(positions, query, key)
        if not self.last or self.last[0] is not positions:
            axes, tokens = positions.shape
            angles = self.cos_sin_cache.index_select(0, positions.flatten()).view(axes, tokens, -1)
            table = angles.gather(0, self.owner.expand(1, tokens, -1))[0].to(query.dtype)
            self.last = positions, torch.arange(tokens, device=query.device), table
        _, rows, table = self.last
        return rotary_embedding.impl_fn(rows, query, key, self.head_size, table, self.is_neox_style)
