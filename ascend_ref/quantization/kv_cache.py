# Exported from notebooks/features/11_quantized_cache.md; last synced as 8c3025e175ae.
"""Paged attention over a cache of int8 keys and values, with a fixed scale for each channel."""

from itertools import groupby, pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention

from ascend_ref import ops
from ascend_ref.layers.attention import PagedAttention, Paging
from ascend_ref.quantization.modelslim import ModelSlim
from ascend_ref.quantization.shards import own_heads

logger = init_logger("vllm.ascend_ref")


class Int8Attention(PagedAttention):
    cache_dtype = torch.int8

    def __init__(self, plain: PagedAttention, scales: Tensor, zeros: Tensor) -> None:
        """`scales` and `zeros` are half [2, kv_heads * head_size]: the keys', then the values'."""
        super().__init__(plain.num_heads, plain.head_size, plain.scale, plain.num_kv_heads)
        self.scales = scales.clamp(min=2**-14)  # so that the reciprocal fits float16
        self.offsets = -zeros
        self.rounding = list(zip(1 / self.scales, zeros, strict=True))

    def bind(self, cache: Tensor) -> None:
        super().bind(cache)
        self.no_lse = self.scales.new_empty(1)
        self.unpaged: dict[str, Any] = self.constants | {"block_size": 0}
        shared = ("num_heads", "num_key_value_heads", "scale", "block_size")
        self.decoding = {name: self.constants[name] for name in shared} | {"input_layout": "BNSD"}
        for index, name in enumerate(("key", "value")):
            self.decoding[f"{name}_antiquant_scale"] = self.scales[index : index + 1]
            self.decoding[f"{name}_antiquant_offset"] = self.offsets[index : index + 1]

    def decode(self, query: Tensor, output: Tensor, paging: Paging, requests: slice) -> None:
        paging.attend(
            query.unsqueeze(2),
            *self.read,
            block_table=paging.block_table[requests],
            actual_seq_lengths_kv=paging.kv_lengths[requests],
            out=[output.unsqueeze(2), self.no_lse],
            **self.decoding,
        )

    def prefill(self, query: Tensor, output: Tensor, paging: Paging, request: int) -> None:
        length = paging.kv_lengths[request]
        blocks = paging.block_table[request, : -(-length // self.constants["block_size"])]
        history = []
        for cache, scales, offsets in zip(self.read, self.scales, self.offsets, strict=True):
            rows = cache.index_select(0, blocks).flatten(0, 1)[:length].to(query.dtype)
            history.append(rows.add_(offsets).mul_(scales).view(length, -1, self.head_size))
        ops.npu_fused_infer_attention_score_out(
            query,
            *history,
            actual_seq_lengths=[len(query)],
            actual_seq_lengths_kv=[length],
            out=[output, self.no_lse],
            **self.unpaged,
        )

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
        paging, query = attn_metadata, query.contiguous()
        key, value = (
            ops.npu_quantize(rows.flatten(1), factor, zero, torch.qint8, -1, False).view(rows.shape)
            for rows, (factor, zero) in zip((key, value), self.rounding, strict=True)
        )
        ops.npu_scatter_pa_kv_cache(
            key, value, self.keys, self.values, paging.slots, cache_mode="Norm"
        )
        first, edges = 0, [0, *paging.query_ends]
        for count, run in groupby(end - start for start, end in pairwise(edges)):
            last = first + len(list(run))
            if count == 1:
                tokens = slice(edges[first], edges[last])
                self.decode(query[tokens], output[tokens], paging, slice(first, last))
            else:
                for request in range(first, last):
                    tokens = slice(edges[request], edges[request + 1])
                    self.prefill(query[tokens], output[tokens], paging, request)
            first = last
        return output


def use_int8_cache(model: nn.Module, format: ModelSlim, config: VllmConfig) -> None:
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Attention)}
    if any(layer.sliding_window for layer in layers.values()):
        logger.info_once("An int8 KV cache cannot have a sliding window: the cache stays half")
        return
    if envs.VLLM_BATCH_INVARIANT:
        raise ValueError("VLLM_BATCH_INVARIANT cannot hold with this checkpoint's int8 KV cache")
    for name, layer in layers.items():
        projections = [f"{name.rpartition('.')[0]}.{leaf}" for leaf in ("k_proj", "v_proj")]
        for projection in projections:
            if projection not in format.cache:
                raise ValueError(f"{format.file} has no entry for {projection}.kv_cache_scale")
        both = torch.stack([format.cache[projection] for projection in projections], dim=1)
        both = own_heads(both, layer.num_kv_heads * layer.head_size).contiguous()
        scales, zeros = both.to(config.device_config.device, layer.dtype)
        layer.impl = Int8Attention(cast(PagedAttention, layer.impl), scales, zeros)
        layer.kv_cache_torch_dtype = torch.int8
