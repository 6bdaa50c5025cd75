# Exported from notebooks/operators/03_attention_rules.md; last synced as 43d156eb5dd6.
"""Contracts of the operators that write the paged KV cache and attend over it."""

import inspect
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ascend_ref.host import attention, rows
from ascend_ref.ops import formulas
from ascend_ref.ops.operator import (
    CARD_RULES,
    FLOATS,
    HALVES,
    INDICES,
    Operator,
    operator,
    readable,
    require,
    unimplemented,
    within,
)

MASK_SHAPES = ((2048, 2048), (1, 2048, 2048), (1, 1, 2048, 2048))


@operator(formulas.npu_scatter_pa_kv_cache, rows.npu_scatter_pa_kv_cache)
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    compress_lens: Tensor | None = None,
    compress_seq_offsets: Tensor | None = None,
    seq_lens: Tensor | None = None,
    cache_mode: str | None = "PA_NZ",
) -> None:
    """Writes `[T, Nkv, D]` rows into their slots of `[blocks, block_size, Nkv, D]` caches."""
    unimplemented(
        compress_lens=compress_lens, compress_seq_offsets=compress_seq_offsets, seq_lens=seq_lens
    )
    require(cache_mode in (None, "Norm"), 'pass cache_mode="Norm": the default is the NZ layout')
    require(key.dtype in (*FLOATS, torch.int8), "the key is half, float32 or int8")
    for new, cache in ((key, key_cache), (value, value_cache)):
        require(new.dtype == cache.dtype == key.dtype, "rows and caches share a dtype")
        require(new.is_contiguous() and cache.is_contiguous(), "rows and caches are contiguous")
        require(
            new.ndim == 3 and cache.shape[2:] == new.shape[1:],
            "rows are [T, Nkv, D] and caches [blocks, block_size, Nkv, D]",
        )
    require(key.shape[:2] == value.shape[:2], "key and value differ only in their head size")
    require(key_cache.shape[:2] == value_cache.shape[:2], "the caches have the same blocks")
    require(slot_mapping.is_contiguous(), "slots are contiguous")
    require(slot_mapping.dtype in INDICES, "slots are int32 or int64")
    require(slot_mapping.shape == key.shape[:1], "there is one slot for each token")
    if readable(slot_mapping) and (slots := slot_mapping.tolist()):
        capacity = key_cache.shape[0] * key_cache.shape[1]
        require(min(slots) >= 0 and max(slots) < capacity, "slots are inside the cache (-1 is not)")
        require(len(set(slots)) == len(slots), "slots are distinct")


def check_totals(totals: Sequence[int], tokens: int, name: str) -> None:
    require(all(a <= b for a, b in pairwise([0, *totals])), f"`{name}` is a running total")
    require(totals[-1] == tokens, f"`{name}` ends at the number of tokens")


def check_paging(cache: Tensor, table: Tensor, size: int, lengths: Sequence[int]) -> None:
    require(cache.ndim == 3, "the host implements the cache as [blocks, block_size, Nkv * D]")
    blocks, block_size, width = cache.shape
    require(blocks and size == block_size, "`block_size` is that of a cache that is not empty")
    require(0 < size <= 1024 and size % 16 == 0, "the block size is a multiple of 16 up to 1024")
    require(width <= 65535, "Nkv * D is at most 65535")
    require(table.dtype == torch.int32 and table.ndim == 2, "the block table is an int32 matrix")
    require(table.shape[0] == len(lengths), "the block table has one row for each request")
    require(min(lengths) >= 0, "KV lengths are not negative")
    require(max(lengths) <= table.shape[1] * size, "the block table covers the longest request")
    if not within(table, 0, blocks):  # entries past a request's end may hold anything
        used = (row[: -(-length // size)] for row, length in zip(table, lengths, strict=False))
        require(all(within(ids, 0, blocks) for ids in used), "block ids are inside the cache")


def check_mask(mask: Tensor | None, mode: int, before: int, after: int) -> None:
    require(mode in (0, 3, 4), "the host implements sparse modes 0, 3 and 4")
    if mask is None:
        require(mode == 0, "sparse modes 3 and 4 need the 2048 x 2048 triangle as `atten_mask`")
        return
    require(mode, "the host implements sparse mode 0 only without a mask")
    require(mask.dtype in (torch.bool, torch.int8, torch.uint8), "the mask is bool, int8 or uint8")
    require(mask.shape in MASK_SHAPES and mask.is_contiguous(), "the mask is 2048 x 2048")
    require(mode == 3 or min(before, after) >= 0, "the host implements bands around the token")
    if readable(mask):  # one row tells the usual mistakes apart: inverted, transposed, shifted
        a, b, c = mask.numpy().ravel()[2048:2051].tolist()
        require(c and not a and not b, "the mask is nonzero strictly above the diagonal")


def check_int8(
    query: Tensor, width: int, scales: Sequence[Tensor | None], offsets: Sequence[Tensor | None]
) -> None:
    require(all(scale is not None for scale in scales), "an int8 cache needs both its scales")
    require((offsets[0] is None) == (offsets[1] is None), "offsets come as a pair")
    for pair in (scales, offsets):
        require(len({getattr(x, "shape", None) for x in pair}) == 1, "a pair has one shape")
    heads, size = width // query.shape[-1], query.shape[-1]
    for tensor in (*scales, *offsets):
        if tensor is not None:
            require(tensor.dtype == query.dtype, "scales and offsets have the query's dtype")
            require(
                tensor.shape in ((1, heads, 1, size), (1, heads, size), (1, width)),
                "scales and offsets are [1, Nkv, 1, D], [1, Nkv, D] or [1, Nkv * D]",
            )


def check_rope(query: Tensor, key: Tensor, kv_heads: int, ropes: Sequence[Tensor | None]) -> None:
    heads, size = query.shape[1], query.shape[-1]
    require(size in (128, 512), "with rope inputs the head size is 128 or 512")
    if size == 512:
        require(kv_heads == 1, "a head size of 512 has one KV head")
        require(heads in [1 << n for n in range(8)], "1, 2, 4 ... 128 heads share a size of 512")
    for main, rope in zip((query, key), ropes, strict=True):
        require(rope is not None, "`query_rope` and `key_rope` come as a pair")
        assert rope is not None
        shape = (*main.shape[:-1], main.shape[-1] // size * 64)
        require(rope.shape == shape, "a rope input is shaped like its query or key, with D = 64")
        require(
            rope.dtype == main.dtype == query.dtype, "rope inputs and key have the query's dtype"
        )
        require(rope.is_contiguous(), "rope inputs are contiguous")


def check_single_tokens(key: Tensor, longest: int, window: int | None) -> None:
    require(key.numel() < 2**31, "with one query token a cache has under 2**31 elements")
    require(longest <= 262144, "with one query token the KV length is at most 262144")
    require(window is None or longest <= window + 1, "with one query token a band is ignored")


@operator(formulas.npu_fused_infer_attention_score, attention.npu_fused_infer_attention_score)
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_padding_size: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None,
    value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: Sequence[int] | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
) -> None:
    """Returns attention's output, shaped like the query, and an empty log-sum-exp.

    In TND the query is `[T, N, D]` and `actual_seq_lengths` its running total by request. With a
    block table the KV lengths are each request's own; without, they too are a running total.
    In BNSD the query is `[B, N, 1, D]`, nothing is masked, and the paged cache may be int8.
    """
    given = locals()
    unimplemented(**{name: given[name] for name in UNIMPLEMENTED})
    require(input_layout in ("TND", "BNSD"), "the host implements the layouts TND and BNSD")
    require(query.dtype in (HALVES if CARD_RULES.get() else FLOATS), "the query is half")
    require(query.ndim == len(input_layout), "the query has a dimension for each layout letter")
    require(key.shape == value.shape and key.dtype == value.dtype, "key and value are alike")
    for tensor in (query, key, value):
        require(tensor.is_contiguous(), "query, key and value are contiguous")
    heads, size, kv_heads = query.shape[1], query.shape[-1], num_key_value_heads or num_heads
    require(0 < heads == num_heads <= 256, "`num_heads` is the query's, and at most 256")
    if query_rope is None and key_rope is None:
        require(size in (64, 128, 192), "the head size is 64, 128 or 192")
    else:
        check_rope(query, key, kv_heads, (query_rope, key_rope))
    most = 128 if size == 512 else 64
    require(heads % kv_heads == 0 < heads // kv_heads <= most, "1 to 64 heads share each KV head")
    precisions = (0, 1) if query.dtype == torch.float16 else (0,)
    require(inner_precise in precisions, "`inner_precise` is 0, or 1 for float16")

    lengths = actual_seq_lengths_kv or ()
    require(0 < len(lengths) <= 4096, "`actual_seq_lengths_kv` lists 1 to 4096 requests")
    if input_layout == "TND":
        totals = actual_seq_lengths or ()
        require(len(totals) == len(lengths), "both length lists have an entry for each request")
        check_totals(totals, query.shape[0], "actual_seq_lengths")
        check_mask(atten_mask, sparse_mode, pre_tokens, next_tokens)
    else:
        require(query.shape[2] == 1, "the host implements BNSD for one query token")
        require(block_table is not None and atten_mask is None, "BNSD is paged, with no mask")
        require(len(lengths) == query.shape[0], "there is a KV length for each request")
        require(block_size <= 512, "with one query token the block size is at most 512")
    if block_table is None:
        require(key.shape[1:] == (kv_heads, size), "without a block table, keys are [T, Nkv, D]")
        check_totals(lengths, key.shape[0], "actual_seq_lengths_kv")
        lengths = [stop - start for start, stop in pairwise([0, *lengths])]
    else:
        check_paging(key, block_table, block_size, lengths)
        require(key.shape[2] == kv_heads * size, "the cache is [blocks, block_size, Nkv * D]")
    if input_layout == "BNSD" or all(b - a <= 1 for a, b in pairwise([0, *totals])):
        banded = sparse_mode == 4 and query_rope is None
        check_single_tokens(key, max(lengths), pre_tokens if banded else None)

    scales = key_antiquant_scale, value_antiquant_scale
    offsets = key_antiquant_offset, value_antiquant_offset
    if key.dtype == torch.int8:
        require(input_layout == "BNSD", "TND takes no int8 cache: decode in BNSD")
        require(block_size % 32 == 0, "an int8 cache's block size is a multiple of 32")
        check_int8(query, kv_heads * size, scales, offsets)
    else:
        require(key.dtype == query.dtype, "key and value have the query's dtype, or int8")
        require(all(x is None for x in scales + offsets), "only an int8 cache takes scales")


UNIMPLEMENTED = [
    *("pse_shift", "query_padding_size", "kv_padding_size", "softmax_lse_flag"),
    *("dequant_scale1", "quant_scale1", "dequant_scale2", "quant_scale2", "quant_offset2"),
    *("antiquant_scale", "antiquant_offset"),
    *("antiquant_mode", "key_antiquant_mode", "value_antiquant_mode"),
    *("key_shared_prefix", "value_shared_prefix", "actual_shared_prefix_len"),
    "key_rope_antiquant_scale",
]


def check_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    workspace: Tensor | None = None,
    out: Sequence[Tensor],
    **options: Any,
) -> None:
    """The same attention, written into `out = [output, lse]`, as a graph needs it."""
    npu_fused_infer_attention_score.contract(query, key, value, **options)
    require(len(out) == 2, "`out` is [output, lse]")
    require(
        out[0].shape == query.shape and out[0].dtype == query.dtype and out[0].is_contiguous(),
        "the output is contiguous, with the query's shape and dtype",
    )


check_out.__dict__["__signature__"] = inspect.Signature(
    [
        *inspect.signature(npu_fused_infer_attention_score.contract).parameters.values(),
        *(inspect.signature(check_out).parameters[name] for name in ("workspace", "out")),
    ]
)
npu_fused_infer_attention_score_out = Operator(
    "npu_fused_infer_attention_score.out",
    check_out,
    formulas.npu_fused_infer_attention_score_out,
    attention.npu_fused_infer_attention_score,
)
