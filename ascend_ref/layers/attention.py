# Exported from notebooks/engine/05_attention.md; last synced as d93dbe414697.
"""Paged attention: write this step's keys and values, then attend over the cache in place."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

from ascend_ref import ops

HEAD_SIZES = (64, 128, 192)
CAUSAL, BAND = 3, 4  # the operator's sparse modes
Attend = Callable[..., object]  # calls the operator, or records the call in a graph
EAGER: Attend = ops.npu_fused_infer_attention_score_out


@dataclass
class Paging:
    """Where the tokens of one forward pass live. The layers of a group get the same one."""

    slots: Tensor  # int32 [tokens]: block * block_size + offset
    block_table: Tensor  # int32 [requests, blocks]
    query_ends: list[int]  # a running total of this step's tokens
    kv_lengths: list[int]  # each request's length, this step included
    attend: Attend = EAGER


@cache
def causal_mask(device: torch.device) -> Tensor:
    """The one mask that the operator accepts in its causal modes, whatever the lengths."""
    return torch.ones(2048, 2048, dtype=torch.int8).triu(1).to(device)


class PagedAttention(AttentionImpl[Any]):
    cache_dtype: torch.dtype | None = None  # if it is not the model's
    paged = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **extras: object,
    ) -> None:
        refused = {
            f"head size {head_size} (a card takes {HEAD_SIZES})": not self.takes(head_size),
            "ALiBi": alibi_slopes is not None,
            "attention soft-capping": bool(logits_soft_cap),
            f"{attn_type} attention": self.paged and attn_type != AttentionType.DECODER,
            "a KV cache shared between layers": kv_sharing_target_layer_name is not None,
            **{name: value is not None for name, value in extras.items()},
        }
        if features := [feature for feature, used in refused.items() if used]:
            raise ValueError(f"ascend_ref cannot run a model with {', '.join(features)}")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads = num_kv_heads or num_heads
        self.window, self.kv_cache_dtype = sliding_window, kv_cache_dtype

    def takes(self, head_size: int) -> bool:
        return head_size in HEAD_SIZES

    def cache_shape(self, blocks: int, block_size: int) -> tuple[int, ...]:
        return 2, blocks, block_size, self.num_kv_heads, self.head_size

    def bind(self, cache: Tensor) -> None:
        self.keys, self.values = cache
        self.read = tuple(cache.flatten(3))  # attention wants the heads side by side
        self.no_lse = cache.new_empty(1)
        self.constants: dict[str, Any] = {
            "input_layout": "TND",
            "num_heads": self.num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "scale": self.scale,
            "block_size": cache.shape[2],
            "atten_mask": causal_mask(cache.device),
            "sparse_mode": CAUSAL,
        }
        if self.window:  # vLLM's window counts the token itself, the operator's does not
            self.constants.update(sparse_mode=BAND, pre_tokens=self.window - 1, next_tokens=0)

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
        paging, key, value = attn_metadata, key.contiguous(), value.contiguous()
        ops.npu_scatter_pa_kv_cache(
            key, value, self.keys, self.values, paging.slots, cache_mode="Norm"
        )
        paging.attend(
            query.contiguous(),
            *self.read,
            block_table=paging.block_table,
            actual_seq_lengths=paging.query_ends,
            actual_seq_lengths_kv=paging.kv_lengths,
            out=[output, self.no_lse],
            **self.constants,
        )
        return output


class AscendAttentionBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM's name for any backend from outside its tree

    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type:
        return AttentionMetadataBuilder  # never built: the runner makes the Paging itself

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return 128
