# Exported from notebooks/devices/07_selfcheck.md; last synced as ef6ae4d603ed.
"""The calls that selfcheck makes: first those that Huawei's pages leave in doubt, then the rest."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ascend_ref import ops
from ascend_ref.selfcheck.comparison import Program, Side

BLOCK, HIDDEN, WIDE, VOCABULARY = 128, 576, 1536, 49152  # SmolLM2-135M's sizes


def attention(
    side: Side,
    queries: Sequence[int] = (1, 1, 1),
    lengths: Sequence[int] = (5, 128, 300),
    heads: tuple[int, int, int] = (8, 2, 128),  # query heads, KV heads, head size
    shared: bool = False,
    window: int = 0,
    into: bool = False,
) -> Tensor:
    """Paged attention in the TND layout, as the attention layer calls it."""
    query_heads, kv_heads, size = heads
    width = -(-max(lengths) // BLOCK)
    table = torch.arange(len(lengths) * width).flip(0).view(-1, width)
    if shared:  # every request has the same prefix, and the cache holds it once
        table = table % width
    query = side.normal(sum(queries), query_heads, size, scale=3)  # sharp, so that errors show
    caches = [side.normal(int(table.max()) + 1, BLOCK, kv_heads * size) for _ in "kv"]
    options: dict[str, Any] = {
        "atten_mask": side.tensor(torch.ones(2048, 2048, dtype=torch.int8).triu(1), torch.int8),
        "block_table": side.tensor(table, torch.int32),
        "actual_seq_lengths": list(accumulate(queries)),
        "actual_seq_lengths_kv": list(lengths),
        "input_layout": "TND",
        "num_heads": query_heads,
        "num_key_value_heads": kv_heads,
        "scale": size**-0.5,
        "block_size": BLOCK,
        "sparse_mode": 3,
    }
    if window:
        options.update(sparse_mode=4, pre_tokens=window - 1, next_tokens=0)
    if size == 512:  # latent attention, whose values are its keys
        caches[1], options["key_rope"] = caches[0], side.normal(len(caches[0]), BLOCK, 64)
        options["query_rope"] = side.normal(len(query), query_heads, 64, scale=3)
    if into:
        options["out"] = [torch.empty_like(query), query.new_empty(1)]
        side(ops.npu_fused_infer_attention_score_out, query, *caches, **options)
        return options["out"][0]  # type: ignore[no-any-return]
    output: Tensor = side(ops.npu_fused_infer_attention_score, query, *caches, **options)[0]
    return output


def int8_attention(side: Side) -> Any:
    caches = [side.between(-128, 128, 4, BLOCK, 2 * 128, dtype=torch.int8) for _ in "kv"]
    return side(
        ops.npu_fused_infer_attention_score,
        side.normal(2, 8, 1, 128),
        *caches,
        block_table=side.tensor([[3, 0], [1, 2]], torch.int32),
        actual_seq_lengths_kv=[130, 256],
        key_antiquant_scale=side.between(0.01, 0.02, 1, 2 * 128),
        value_antiquant_scale=side.between(0.01, 0.02, 1, 2 * 128),
        input_layout="BNSD",
        num_heads=8,
        num_key_value_heads=2,
        scale=128**-0.5,
        block_size=BLOCK,
    )[0]


def by_head(side: Side) -> Any:
    """The query is a slice, and 128 heads of latents are too wide to go with the tokens first."""
    query, latents = side.normal(33, 16, 192)[..., :128], side.normal(3, 128, 512).transpose(0, 1)
    product = partial(side, ops.npu_transpose_batchmatmul)
    absorbed = product(query, side.normal(16, 128, 512), perm_x1=(1, 0, 2))
    return absorbed, product(latents, side.normal(128, 512, 128))


def cache_write(side: Side, heads: int = 3, sizes: tuple[int, int] = (64, 64)) -> Any:
    rows = [side.normal(5, heads, size) for size in sizes]
    caches = [side.normal(3, BLOCK, heads, size) for size in sizes]
    slots = side.tensor([0, 127, 128, 383, 7], torch.int32)
    side(ops.npu_scatter_pa_kv_cache, *rows, *caches, slots, cache_mode="Norm")
    return caches


def rms_norm(side: Side, *shape: int) -> Any:
    return side(ops.npu_rms_norm, side.normal(*shape), side.normal(shape[-1]), 1e-5)


def add_rms_norm(side: Side) -> Any:
    x, residual = side.normal(33, HIDDEN), side.normal(33, HIDDEN)
    return side(ops.npu_add_rms_norm, x, residual, side.normal(HIDDEN), 1e-5)


def rope(side: Side, mode: str, size: int, rotary_size: int) -> Any:
    """Query and key are slices of one fused projection, so they are not contiguous."""
    query, key, _ = side.normal(33, 15 * size).tensor_split([9 * size, 12 * size], 1)
    positions = side.between(0, 512, 33, dtype=torch.int32)
    cache = side.between(-1, 1, 512, rotary_size)
    options = {"mrope_section": [0, 0, 0], "rotary_mode": mode}
    return side(ops.npu_mrope, positions, query, key, cache, size, **options)


def linear(side: Side, layout: int) -> Any:
    weight, bias = side(ops.npu_format_cast, side.normal(WIDE, HIDDEN), layout), side.normal(WIDE)
    one, many = side.normal(1, HIDDEN), side.normal(70, HIDDEN)
    return side(ops.linear, one, weight), side(ops.linear, many, weight, bias)


def add_linear(side: Side) -> Any:
    """As for one part of a fused layer's adapter, which must leave the other columns alone."""
    y, low = side.normal(33, HIDDEN + WIDE), side.normal(33, 2, 16)
    side(ops.add_linear, y[:, HIDDEN:], low[:, 1], side.normal(WIDE, 16, scale=0.25))
    return y


def embedding(side: Side) -> Any:
    ids = side.between(0, 1000, 33, dtype=torch.int32)
    return side(ops.embedding, ids, side.normal(1000, HIDDEN))


def logits(side: Side) -> Tensor:
    return side.normal(4, VOCABULARY, scale=6, dtype=torch.float32)


def top_k_top_p(side: Side) -> Any:
    x, k = logits(side), side.tensor([1, 20, 50, 1024], torch.int32)
    p = side.tensor([0.5, 0.8, 0.9, 0.6], torch.float32)
    return [side(ops.npu_top_k_top_p, x, *limits) for limits in ((p, k), (p, None), (None, k))]


def draw(side: Side) -> Any:
    return side(ops.draw, logits(side), side.tensor([0.1, 0.3, 0.5, 0.7], torch.float32))


def forbid(side: Side) -> Any:
    masks = side.between(-(2**31), 2**31, 4, -(-VOCABULARY // 32), dtype=torch.int32)
    return side(ops.forbid, side.normal(4, VOCABULARY), masks)


def standing(side: Side) -> Any:
    return side(ops.standing, side.normal(4, VOCABULARY), side.tensor([0, 5, 9, 77], torch.int64))


def int8_product(side: Side, by_token: bool) -> Any:
    """The product gets integers of its own, so a step of rounding before it is not its error."""
    x = side.between(-128, 128, 33, HIDDEN, dtype=torch.int8)
    weight = side.between(-128, 128, HIDDEN, WIDE, dtype=torch.int8)
    weight = side(ops.npu_format_cast, weight, ops.NZ)
    scale = side.between(1e-5, 2e-5, WIDE, dtype=torch.float32)
    if by_token:
        options = {"pertoken_scale": side.between(0.5, 2, 33, dtype=torch.float32)}
    else:
        options = {"bias": side.between(-9999, 9999, WIDE, dtype=torch.int32)}
        if side.dtype == torch.float16:
            scale = side(ops.npu_trans_quant_param, scale)
    return side(ops.npu_quant_matmul, x, weight, scale, output_dtype=side.dtype, **options)


def quantize(side: Side) -> Any:
    x, scale, offset = side.normal(33, HIDDEN), side.tensor([32]), side.tensor([3])
    return side(ops.npu_quantize, x, scale, offset, torch.qint8, -1, False)


def columns(side: Side) -> Any:
    weight = side(ops.pack_quantized, side.between(-128, 128, HIDDEN, WIDE, dtype=torch.int8))
    return side(ops.columns, side.between(0, WIDE, 33, dtype=torch.int32), weight)


def weight_only_product(side: Side, bits: int, group: int) -> Any:
    limit, dtype = 2 ** (bits - 1), torch.int8 if bits == 8 else torch.int32
    weight = side.between(-limit, limit, HIDDEN, WIDE, dtype=dtype)
    if bits == 4:
        weight = side(ops.npu_convert_weight_to_int4pack, weight)
    weight = side(ops.pack_quantized, weight)
    shape = (-(-HIDDEN // group), WIDE) if group else (WIDE,)
    scale, offset = side.between(0.01, 0.02, *shape), side.between(-3, 3, *shape)
    product = partial(side, ops.npu_weight_quant_batchmatmul, antiquant_group_size=group)
    return [product(side.normal(rows, HIDDEN), weight, scale, offset) for rows in (1, 33)]


def gating(side: Side, grouped: bool) -> Any:
    ranks = torch.rand(33, 64, generator=side.generator).argsort(1)
    options: dict[str, Any] = {}
    if grouped:
        options = {"group_count": 8, "k_group": 3, "group_select_mode": 1, "norm_type": 1}
        options["bias"] = side.between(0, 0.2, 64, dtype=torch.float32)
    x = side.tensor(ranks / 16 - 2, torch.float32 if grouped else None)
    weights, ids, _ = side(ops.npu_moe_gating_top_k, x, 6, **options)
    ids, order = ids.cpu().sort(1)
    return ids, *(w.cpu().gather(1, order) for w in (weights, side(ops.normalize, weights)))


def routing(side: Side) -> Any:
    x, ids = side.normal(33, HIDDEN), side.between(0, 16, 33, 4, dtype=torch.int32)
    options = {"expert_num": 17, "active_expert_range": [0, 17], "expert_tokens_num_flag": True}
    rows, index, totals, _ = side(ops.npu_moe_init_routing_v2, x, ids, **options)
    owners = torch.searchsorted(totals.cpu(), index.cpu().long(), right=True)
    weights = side.between(0, 1, 33, 4)
    return totals, owners, side(ops.npu_moe_token_unpermute, rows, index, weights)


def grouped_product(side: Side, scheme: str, rows: int = 40) -> Any:
    x, weight = side.normal(rows, HIDDEN), side.normal(4, 192, HIDDEN).mT
    options: dict[str, Any] = {"group_list": side.tensor([7, 7, 8, 40], torch.int64)}
    if scheme != "float":
        weight = side.between(-128, 128, 4, HIDDEN, 192, dtype=torch.int8)
    if scheme == "W8A8":
        x = side.between(-128, 128, rows, HIDDEN, dtype=torch.int8)
        dtype = torch.float32 if side.dtype == torch.float16 else None
        options["scale"] = [side.between(1e-5, 2e-5, 4, 192, dtype=dtype)]
        options["per_token_scale"] = [side.between(0.5, 2, rows, dtype=torch.float32)]
        options["output_dtype"] = side.dtype
    elif scheme != "float":
        shape = (4, HIDDEN // 64, 192) if scheme == "int4" else (4, 192)
        options["antiquant_scale"] = [side.between(0.01, 0.02, *shape)]
        options["antiquant_offset"] = [side.between(-3, 3, *shape)]
    if scheme == "int4":
        values = side.between(-8, 8, 4 * HIDDEN, 192, dtype=torch.int32)
        weight = side(ops.npu_convert_weight_to_int4pack, values).view(4, HIDDEN, -1)
    weight = side(ops.pack_experts, weight, scheme == "W8A8")
    (y,) = side(ops.npu_grouped_matmul, [x], [weight], split_item=2, group_type=0, **options)
    return y[:40]


DOUBTS: dict[str, Program] = {
    "attention: head size 64 with GQA, decode": partial(attention, heads=(9, 3, 64)),
    "attention: head size 64 with GQA, prefill": partial(
        attention, queries=(5, 1, 140), heads=(9, 3, 64)
    ),
    "attention: empty requests as graph padding": partial(
        attention, queries=(1, 2, 0, 0), lengths=(200, 2, 0, 0), into=True
    ),
    "attention: shared blocks outnumber the cache": partial(
        attention, lengths=(257, 280, 300), shared=True
    ),
    "attention: latent, a prompt among decodes": partial(
        attention, queries=(5, 1, 140), heads=(16, 1, 512)
    ),
    "cache write: latents beside rotary channels": partial(cache_write, heads=1, sizes=(512, 64)),
    "attention: sliding window, one among several": partial(
        attention, queries=(1, 1, 2), lengths=(300, 128, 2), window=32
    ),
    "int4 product: a partial last group": partial(weight_only_product, bits=4, group=128),
    "experts: rows past the last group": partial(grouped_product, scheme="float", rows=50),
}

ORDINARY: dict[str, Program] = {
    "attention: decode": attention,
    "attention: prefill among decodes": partial(attention, queries=(5, 1, 140)),
    "attention: head size 192, into a buffer": partial(attention, heads=(4, 4, 192), into=True),
    "attention: sliding window, prefill": partial(attention, queries=(5, 9, 140), window=32),
    "attention: int8 cache": int8_attention,
    "attention: latent, 128 heads": partial(attention, heads=(128, 1, 512), into=True),
    "a matrix for each head": by_head,
    "cache write": cache_write,
    "RMS norm": lambda side: rms_norm(side, 33, HIDDEN),
    "RMS norm of each head": lambda side: rms_norm(side, 5, 8, 128),
    "add and RMS norm": add_rms_norm,
    "SwiGLU": lambda side: side(ops.npu_swiglu, side.normal(33, 2 * WIDE)),
    "rope: halves": partial(rope, mode="half", size=64, rotary_size=64),
    "rope: interleaved, partial": partial(rope, mode="interleave", size=128, rotary_size=64),
    "linear": partial(linear, layout=ops.ND),
    "linear: NZ weight": partial(linear, layout=ops.NZ),
    "linear: added to a slice": add_linear,
    "embedding": embedding,
    "argmax": lambda side: side(ops.argmax, logits(side)),
    "top-k and top-p": top_k_top_p,
    "draw": draw,
    "grammar mask": forbid,
    "rank and normalising sum": standing,
    "quantize: static": quantize,
    "quantize: by token": lambda side: side(ops.npu_dynamic_quant, side.normal(33, HIDDEN)),
    "W8A8 product: static": partial(int8_product, by_token=False),
    "W8A8 product: by token": partial(int8_product, by_token=True),
    "W8A16 product": partial(weight_only_product, bits=8, group=0),
    "int8 embedding": columns,
    "int4 product": partial(weight_only_product, bits=4, group=64),
    "experts: softmax gating": partial(gating, grouped=False),
    "experts: grouped sigmoid gating": partial(gating, grouped=True),
    "experts: sort and combine": routing,
    **{
        f"experts: {scheme} product": partial(grouped_product, scheme=scheme)
        for scheme in ("float", "W8A8", "W8A16", "int4")
    },
}
