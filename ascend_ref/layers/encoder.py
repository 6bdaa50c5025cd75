# Exported from notebooks/models/04_pooling.md; last synced as cdf5a87c6c6a.
"""Attention in which a token sees its whole sequence, and nothing is cached."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import MMEncoderAttention

from ascend_ref.layers.attention import (
    BAND,
    EAGER,
    HEAD_SIZES,
    AscendAttentionBackend,
    Attend,
    PagedAttention,
    Paging,
    causal_mask,
)


def widen(heads: Tensor) -> Tensor:
    """A contiguous [tokens, heads, size] whose size a card takes."""
    size = heads.shape[-1]
    spare = min(legal for legal in HEAD_SIZES if legal >= size) - size
    return torch.constant_pad_nd(heads, (0, spare)) if spare else heads.contiguous()


def attend_within(
    ends: list[int], *qkv: Tensor, scale: float, attend: Attend = EAGER, **band: Any
) -> Tensor:
    """Attention inside each of the sequences that end at `ends`."""
    query, key, value = map(widen, qkv)
    output = torch.empty_like(query)
    attend(
        query,
        key,
        value,
        input_layout="TND",
        num_heads=query.shape[1],
        num_key_value_heads=key.shape[1],
        scale=scale,
        actual_seq_lengths=ends,
        actual_seq_lengths_kv=ends,
        out=[output, query.new_empty(1)],
        **band,
    )
    return output[..., : qkv[0].shape[-1]]


class EncoderAttention(PagedAttention):
    paged = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.options: dict[str, Any] = {"scale": self.scale}
        if self.window:  # the mask must be made now: during a capture nothing is computed
            reach, mask = self.window - 1, causal_mask(torch.empty(0).device)
            self.options.update(
                sparse_mode=BAND, pre_tokens=reach, next_tokens=reach, atten_mask=mask
            )

    def takes(self, head_size: int) -> bool:
        return head_size <= max(HEAD_SIZES)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Paging,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        ends, attend = attn_metadata.query_ends, attn_metadata.attend
        return output.copy_(attend_within(ends, query, key, value, attend=attend, **self.options))


class EncoderBackend(AscendAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return EncoderAttention


@MMEncoderAttention.register_oot
class TowerAttention(MMEncoderAttention):
    def forward_oot(
        self, query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor | None = None, **_: Any
    ) -> Tensor:
        rows, length = query.shape[:2]
        if self.head_size > max(HEAD_SIZES) or key.shape[1] != length:
            return self.forward_native(query, key, value, cu_seqlens)
        edges = range(0, rows * length + 1, length) if cu_seqlens is None else cu_seqlens.tolist()
        qkv = (x.reshape(rows * length, -1, self.head_size) for x in (query, key, value))
        return attend_within(list(edges)[1:], *qkv, scale=self.scale).reshape(query.shape)
