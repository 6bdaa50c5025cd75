# Exported from notebooks/models/03_latent_attention.md; last synced as 94d7c8484658.
"""DeepSeek's latent attention, in its absorbed form. Importing this registers it."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.config import CacheConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.mla import MLAModules, MultiHeadLatentAttentionWrapper

from ascend_ref import ops
from ascend_ref.device.current import current_device
from ascend_ref.layers.attention import AscendAttentionBackend, PagedAttention, Paging
from ascend_ref.models.latent_limits import LATENT, ROPE
from ascend_ref.ops.heads import SWAPPED, WIDEST
from ascend_ref.quantization.schemes import Static


class LatentCache(PagedAttention):
    def takes(self, head_size: int) -> bool:
        return head_size == LATENT

    def cache_shape(self, blocks: int, block_size: int) -> tuple[int, ...]:
        return LATENT + ROPE, blocks, block_size  # only the size and the block size matter

    def bind(self, cache: Tensor) -> None:
        latents, ropes = (
            part.view(*cache.shape[1:], 1, -1) for part in cache.tensor_split([LATENT])
        )
        super().bind(latents.expand(2, *latents.shape))
        self.values, self.constants["key_rope"] = ropes, ropes.squeeze(2)

    def attend(
        self, paging: Paging, query: Tensor, query_rope: Tensor, latent: Tensor, key_rope: Tensor
    ) -> Tensor:
        rows = latent.unsqueeze(1), key_rope.unsqueeze(1)
        ops.npu_scatter_pa_kv_cache(*rows, self.keys, self.values, paging.slots, cache_mode="Norm")
        paging.attend(
            query,
            *self.read,
            query_rope=current_device().borrow(query_rope),
            block_table=paging.block_table,
            actual_seq_lengths=paging.query_ends,
            actual_seq_lengths_kv=paging.kv_lengths,
            out=[output := torch.empty_like(query), self.no_lse],
            **self.constants,
        )
        return output


class LatentBackend(AscendAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return LatentCache


class AbsorbedAttention(Attention):
    to_latent: Tensor  # [heads, key size, LATENT]
    from_latent: Tensor  # [heads, LATENT, value size]

    def __init__(self, heads: int, key_size: int, parts: MLAModules, **options: Any) -> None:
        super().__init__(
            heads, LATENT, num_kv_heads=1, head_size_v=ROPE, attn_backend=LatentBackend, **options
        )
        self.key_size, self.parts = key_size, parts

    def process_weights_after_loading(self) -> None:
        layer: Any = self.parts.kv_b_proj
        product = getattr(layer.quant_method, "product", None)
        if product and isinstance(product.pieces[0], Static):
            raise ValueError(f"ascend_ref cannot absorb {layer.prefix}: it is static W8A8")
        identity = torch.eye(LATENT, dtype=self.dtype).to(next(layer.parameters()).device)
        both = layer(identity)[0].view(LATENT, self.num_heads, -1).transpose(0, 1)
        keys, values = both.tensor_split([self.key_size], 2)
        self.to_latent, self.from_latent = keys.mT.contiguous(), values.contiguous()

    def attend(self, query: Tensor, query_rope: Tensor, latent: Tensor, key_rope: Tensor) -> Tensor:
        paging, cache = get_attention_context(self.layer_name)[0], cast(LatentCache, self.impl)
        mixed = cache.attend(paging, by_head(query, self.to_latent), query_rope, latent, key_rope)
        return by_head(mixed, self.from_latent).flatten(1)


def by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """`[tokens, heads, K]` times `[heads, K, N]`, as `[tokens, heads, N]`."""
    if x.shape[1] * x.shape[2] > WIDEST:
        return ops.npu_transpose_batchmatmul(x.transpose(0, 1), matrices)
    return ops.npu_transpose_batchmatmul(x, matrices, perm_x1=SWAPPED)


@MultiHeadLatentAttentionWrapper.register_oot
class LatentLayer(MultiHeadLatentAttentionWrapper):
    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        mla_modules: MLAModules,
        cache_config: CacheConfig | None = None,
        quant_config: object = None,
        prefix: str = "",
        **sparse_only: object,
    ) -> None:
        nn.Module.__init__(self)
        self.parts: Any = mla_modules
        self.q_lora_rank = q_lora_rank
        options = {"scale": scale, "cache_config": cache_config, "prefix": f"{prefix}.attn"}
        self.attention = AbsorbedAttention(num_heads, qk_nope_head_dim, mla_modules, **options)

    def forward(self, positions: Tensor, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        parts, attention = self.parts, self.attention
        if self.q_lora_rank is None:
            query = parts.q_proj(hidden_states)[0]
            latent, key_rope = parts.kv_a_proj_with_mqa(hidden_states)[0].split([LATENT, ROPE], 1)
        else:
            sizes = [self.q_lora_rank, LATENT, ROPE]
            narrow, latent, key_rope = parts.fused_qkv_a_proj(hidden_states)[0].split(sizes, 1)
            query = parts.q_b_proj(parts.q_a_layernorm(narrow))[0]
        heads = query.view(len(query), attention.num_heads, -1)
        query, query_rope = heads.split([attention.key_size, ROPE], 2)
        turned, key_rope = ops.npu_mrope(
            positions,
            query_rope.flatten(1),
            key_rope,
            parts.rotary_emb.cos_sin_cache,
            ROPE,
            mrope_section=[0, 0, 0],
            rotary_mode="interleave",
        )
        latent = parts.kv_a_layernorm(latent)
        mixed = attention.attend(query, turned.view(query_rope.shape), latent, key_rope)
        return cast(Tensor, parts.o_proj(mixed)[0])
