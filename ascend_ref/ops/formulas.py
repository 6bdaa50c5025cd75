# Exported from notebooks/operators/02_formulas.md; last synced as 3c215c99fc2f.
"""What each operator computes, in plain torch: slow, and the oracle for hosts and cards alike."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    x = input.float()
    reciprocal = (x.square().mean(tuple(range(-gamma.ndim, 0)), keepdim=True) + epsilon).rsqrt()
    return (x * reciprocal * gamma).to(input.dtype), reciprocal


def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    total = x1 + x2
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    gate, up = input.float().chunk(2, dim)
    return (functional.silu(gate) * up).to(input.dtype)


def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    rotary_mode: str | None = "half",
    **_: Any,
) -> tuple[Tensor, Tensor]:
    cos, sin = cos_sin_cache[positions].float().unsqueeze(1).chunk(2, -1)
    size = cos_sin_cache.shape[1]
    first, second = slice(0, size // 2), slice(size // 2, size)
    if rotary_mode == "interleave":
        first, second = slice(0, size, 2), slice(1, size, 2)

    def rotate(x: Tensor) -> Tensor:
        heads = torch.unflatten(x, 1, (-1, head_size)).to(torch.float32, copy=True)
        a, b = heads[..., first], heads[..., second]
        heads[..., first], heads[..., second] = a * cos - b * sin, b * cos + a * sin
        return heads.flatten(1).to(x.dtype)

    return rotate(query), rotate(key)


def npu_format_cast(input: Tensor, acl_format: int, **_: Any) -> Tensor:
    return input


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x, weight, bias)


def add_linear(y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return y.add_(linear(x, weight))


def embedding(ids: Tensor, table: Tensor) -> Tensor:
    return functional.embedding(ids, table)


def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    **_: Any,
) -> None:
    key_cache.flatten(0, 1)[slot_mapping] = key
    value_cache.flatten(0, 1)[slot_mapping] = value


def visible(queries: int, keys: int, mode: int, before: int, after: int) -> Tensor:
    """Which keys each query sees, when the last query stands at the last key."""
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys).unsqueeze(1)
    if mode == 4:
        return (-before <= ahead) & (ahead <= after)
    return ahead <= (0 if mode == 3 else queries)


def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    actual_seq_lengths_kv: Sequence[int],
    actual_seq_lengths: Sequence[int] = (),
    block_table: Tensor | None = None,
    scale: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    def history(name: str, cache: Tensor, request: int, size: int = query.shape[-1]) -> Tensor:
        stop = actual_seq_lengths_kv[request]
        if block_table is None:
            rows = cache[actual_seq_lengths_kv[request - 1] if request else 0 : stop]
        else:
            rows = cache[block_table[request, : -(-stop // cache.shape[1])]].flatten(0, 1)[:stop]
        rows = rows.flatten(1).float()
        if (offset := options.get(f"{name}_antiquant_offset")) is not None:
            rows = rows + offset.flatten()
        if (step := options.get(f"{name}_antiquant_scale")) is not None:
            rows = rows * step.flatten()
        rows = torch.unflatten(rows, 1, (-1, size)).transpose(0, 1)
        return rows.repeat_interleave(query.shape[1] // len(rows), 0)

    if input_layout == "BNSD":  # one token a request, and no mask
        actual_seq_lengths, sparse_mode = range(1, len(query) + 1), 0
    tokens = query.flatten(2).float().transpose(0, 1)
    output = torch.zeros_like(tokens)
    if (rope := options.get("query_rope")) is not None:  # more channels for the scores alone
        tokens = torch.cat([tokens, rope.flatten(2).float().transpose(0, 1)], -1)
    for request, (start, stop) in enumerate(pairwise([0, *actual_seq_lengths])):
        keys, values = history("key", key, request), history("value", value, request)
        if rope is not None:
            keys = torch.cat([keys, history("rope", options["key_rope"], request, 64)], -1)
        seen = visible(stop - start, keys.shape[1], sparse_mode, pre_tokens, next_tokens)
        scores = (tokens[:, start:stop] @ keys.mT * scale).masked_fill(~seen, -torch.inf)
        output[:, start:stop] = scores.softmax(-1).masked_fill(~seen, 0) @ values
    return output.transpose(0, 1).contiguous().view(query.shape).to(query.dtype), torch.empty(0)


def npu_fused_infer_attention_score_out(
    *args: Tensor, out: Sequence[Tensor], **options: Any
) -> tuple[Tensor, Tensor]:
    return out[0].copy_(npu_fused_infer_attention_score(*args, **options)[0]), out[1]


def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    rising, order = logits.double().sort(stable=True)
    if k is not None:
        kth = rising.gather(1, logits.shape[1] - k.long().unsqueeze(1))
        rising = rising.masked_fill(rising < kth, -torch.inf)
    if p is not None:
        tail = rising.softmax(-1).cumsum(-1) <= 1 - p.double().unsqueeze(1)
        tail[:, -1] = False
        rising = rising.masked_fill(tail, -torch.inf)
    return rising.scatter(1, order, rising).to(logits.dtype)


def argmax(logits: Tensor) -> Tensor:
    return logits.argmax(-1).to(torch.int32)


def draw(logits: Tensor, uniform: Tensor) -> Tensor:
    weights = logits.softmax(-1)
    # A parallel running total can rise at a token of no weight, so those are struck out.
    totals = torch.where(weights > 0, weights.cumsum(-1), -1.0)
    reached = totals >= uniform.unsqueeze(1) * totals.amax(-1, keepdim=True)
    return argmax(reached.to(logits.dtype))


@cache
def single_bits(device: torch.device) -> Tensor:
    return torch.from_numpy(np.int32(1) << np.arange(32, dtype=np.int32)).to(device)


def forbid(logits: Tensor, masks: Tensor) -> Tensor:
    forbidden = (masks[:, :, None] & single_bits(logits.device)) == 0
    return logits.masked_fill_(forbidden.flatten(1)[:, : logits.shape[1]], -torch.inf)


def standing(logits: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    ranks = (logits >= logits.gather(1, chosen[:, None])).sum(dim=1, dtype=torch.int32)
    peak = logits.amax(1, keepdim=True).float()
    return ranks, peak, (logits - peak).exp_().sum(1, keepdim=True).log_()


def to_int8(x: Tensor) -> Tensor:
    return x.round().clamp(-128, 127).to(torch.int8)


def npu_quantize(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: torch.dtype | int,
    axis: int = 1,
    div_mode: bool = True,
) -> Tensor:
    x = input.float() / scales if div_mode else input.float() * scales
    return to_int8(x if zero_points is None else x + zero_points)


def npu_dynamic_quant(input: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    scale = input.float().abs().amax(-1, keepdim=True) / 127
    return to_int8((input / scale).nan_to_num(0)), scale.squeeze(-1)


def npu_trans_quant_param(
    scale: Tensor, offset: Tensor | None = None, round_mode: int | None = 0
) -> Tensor:
    return scale.view(torch.int32).long() & 0xFFFFE000 | 1 << 46


def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    output_dtype: torch.dtype | int,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if scale.dtype == torch.int64:
        scale = scale.to(torch.int32).view(torch.float32)
    y = x1.double() @ x2.double()
    if bias is not None and bias.dtype == torch.int32:
        y, bias = y + bias, None
    y = y * scale * (1 if pertoken_scale is None else pertoken_scale.unsqueeze(1))
    half = torch.float16 if output_dtype in (torch.float16, 5) else torch.bfloat16
    return (y if bias is None else y + bias).to(half)


def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    nibbles = (weight & 15).to(torch.uint8)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32)


def unpack_int4(words: Tensor) -> Tensor:
    """The int8 values `[K, N]` that int32 words `[K, N / 8]` hold."""
    pairs = words.contiguous().view(torch.int8)
    return torch.stack([pairs << 4, pairs], -1).flatten(1) >> 4


def pack_quantized(weight: Tensor) -> Tensor:
    return weight


def columns(ids: Tensor, weight: Tensor) -> Tensor:
    return weight.index_select(1, ids).T.contiguous()


def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: None = None,
    quant_offset: None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: None = None,
) -> Tensor:
    restored = (unpack_int4(weight) if weight.dtype == torch.int32 else weight).float()
    group = torch.arange(len(restored)) // (antiquant_group_size or len(restored))
    if antiquant_offset is not None:
        restored = restored + antiquant_offset.reshape(-1, antiquant_offset.shape[-1])[group]
    y = x.float() @ (restored * antiquant_scale.reshape(-1, antiquant_scale.shape[-1])[group])
    return (y if bias is None else y + bias).to(x.dtype)
