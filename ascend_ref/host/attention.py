# Exported from notebooks/operators/10_attention.md; last synced as 5e068eff29c2.
"""Attention that reads the paged cache where it lies, for a whole mixed batch in one launch."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ascend_ref.host.compiler import Kernel
from ascend_ref.host.instalments import PART, Job, clear, merge, part_attender
from ascend_ref.host.launch import RECORDING, ceil_div, launch
from ascend_ref.host.paging import Cache, row_of, stager
from ascend_ref.host.simd import (
    Pointer,
    PointerType,
    Site,
    advance,
    inline,
    load,
    primitive,
    stack,
    store,
)
from ascend_ref.host.tiles import BFLOAT16, FLOAT32, PANEL, Layout
from ascend_ref.host.vectors import total

QUERIES, SHARES = 192, 8  # the most rows of a task, and the most tasks for one history
FAR = 1 << 29  # a finite stand-in for infinity


@inline
def find_request(totals: Pointer, requests: int, slot: int, chunk: int) -> int:
    """Request r's chunks of queries take the slots from `r + totals[r] // chunk` on."""
    low, high = 0, requests
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if middle + totals[middle] // chunk <= slot else (low, middle)
    return low


@primitive(lambda pointer, _: pointer)
def shift(site: Site, pointer: Any, count: Any) -> Any:
    """`pointer + count`, for a pointer that may be None."""
    return advance(site, pointer, count) if isinstance(site.types[0], PointerType) else None


@functools.cache
def attention_kernel(size: int, rope: int, layout: Layout) -> Kernel:
    attend, width, slabs = part_attender(size, rope, layout), size + rope, 2 + size // PANEL
    stage_query, stage_rope = (stager(layout, own, width, PANEL) for own in (size, rope))
    kind, query_room, state_room = layout.name, QUERIES * width, QUERIES * slabs * PANEL

    def run(
        task: int, shares: int, workspace: Pointer, parts: int, lengths: Pointer, requests: int,
        query: Pointer, query_rope: Pointer, out: Pointer, group: int, heads: int, scale: float,
        before: int, after: int, keys: Pointer, key_rope: Pointer, values: Pointer, table: Pointer,
        table_stride: int, block_size: int, blocks: int, key_scale: Pointer, key_offset: Pointer,
        value_scale: Pointer, value_offset: Pointer,
    ) -> None:  # fmt: skip
        """With `shares` 1 a task does it all. With more it does some parts, and with 0 merges."""
        task, share = divmod(task, max(shares, 1))
        (slot, head), chunk = divmod(task, heads), QUERIES // group
        request = find_request(lengths, requests, slot, chunk)
        begin, end, ends = lengths[request], lengths[request + 1], lengths + (requests + 1)
        token = begin + (slot - request - begin // chunk) * chunk
        length, origin, tokens = ends[request + 1], head, min(chunk, end - token)
        if table is None:
            length, origin = length - ends[request], head + ends[request] * heads
        position, rows = length - (end - token), tokens * group
        low, high = max(position - before, 0), min(position + tokens + after, length)
        first, stop = low // PART + share, (high + PART - 1) // PART
        if tokens <= 0 or (shares > 1 and first >= stop):
            return

        pages, at = (shift(table, request * table_stride), block_size, blocks), head * size
        start, stride = origin * size, heads * size
        caches = (
            Cache(keys + start, stride, shift(key_scale, at), shift(key_offset, at)),
            Cache(key_rope + origin * rope, heads * rope, None, None),
            Cache(values + start, stride, shift(value_scale, at), shift(value_offset, at)),
        )
        queries, positions = stack(query_room, kind), stack(QUERIES, "int32")
        for index in range(tokens):
            row, own = ((token + index) * heads + head) * group, queries + index * group * width
            soon = row + 4 * heads * group
            stage_query(Cache(query, size, None, None), row, group, soon * size, own)
            stage_rope(Cache(query_rope, rope, None, None), row, group, soon * rope, own + size)
            for member in range(group):
                positions[index * group + member] = position + index
        sequel = row_of(low, *pages) * stride + size
        if head + 1 == heads and request + 1 < requests:
            sequel = row_of(0, shift(pages[0], table_stride), block_size, blocks) * stride - at
        job = Job(queries, positions, rows, before, after, low, high, np.float32(scale), sequel)

        state, fresh = stack(state_room, "float32"), stack(state_room, "float32")
        clear(state, rows, slabs)
        for part in range(first, stop, max(shares, 1)):
            if shares != 1:
                earlier = (token * heads * group + head * rows) * parts + part * rows
                fresh = workspace + earlier * slabs * PANEL
            if shares:
                attend(job, pages, caches, part, fresh)
            if shares <= 1:
                merge(state, fresh, rows, slabs)
        for row in range(rows if shares <= 1 else 0):
            target = out + (((token + row // group) * heads + head) * group + row % group) * size
            weight = total(load(state + (rows + row) * PANEL, PANEL))
            for slab in range(slabs - 2):
                sums = load(state + ((slab + 2) * rows + row) * PANEL, PANEL)
                store(target + slab * PANEL, sums * (1 / weight if weight != 0 else 0.0))

    return Kernel(run, (size, rope, layout.name))


def length_table(totals: Sequence[int], lengths: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.array([0, *totals, 0, *lengths], np.int64))


def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    actual_seq_lengths_kv: Sequence[int],
    actual_seq_lengths: Sequence[int] = (),
    block_table: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    scale: float = 1.0,
    pre_tokens: int = FAR,
    next_tokens: int = FAR,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    out: Sequence[Tensor] = (),
    **options: Any,
) -> tuple[Tensor, Tensor]:
    tokens, size, requests = query.shape[0], query.shape[-1], len(actual_seq_lengths_kv)
    output, lse = out or (query.new_empty(query.shape), query.new_empty(0, dtype=torch.float32))
    if input_layout == "BNSD":
        actual_seq_lengths, sparse_mode = range(1, tokens + 1), 0
    band = {0: (FAR, FAR), 3: (FAR, 0), 4: (min(pre_tokens, FAR), min(next_tokens, FAR))}
    rope = 0 if query_rope is None else query_rope.shape[-1]
    if not rope:  # the kernel reads no channel of these
        query_rope, key_rope = query, key
    paired = key.dtype == BFLOAT16.staged == torch.bfloat16  # the CPU multiplies these as they are
    kernel = attention_kernel(size, rope, BFLOAT16 if paired else FLOAT32)

    if block_table is None:
        heads, capacity = key.shape[1], key.shape[0]
        paging: tuple[Any, ...] = None, 0, 0, 0
    else:
        heads, capacity = key.shape[2] // size, block_table.shape[1] * key.shape[1]
        paging = block_table.contiguous(), block_table.shape[1], key.shape[1], key.shape[0]
    if RECORDING.graph is None:
        lengths = length_table(actual_seq_lengths, actual_seq_lengths_kv)
        longest = max(actual_seq_lengths_kv)
    else:
        limits = tokens, capacity, block_table is not None
        lengths = RECORDING.graph.add_lengths(actual_seq_lengths, actual_seq_lengths_kv, limits)
        longest = capacity
    rows, group, parts = tokens * query.shape[1], query.shape[1] // heads, ceil_div(longest, PART)
    tasks = (requests + tokens // (QUERIES // group)) * heads
    split = tasks < 8 * torch.get_num_threads() and rows <= 256 and parts > 1  # idle threads
    workspace = query.new_empty(split * rows * parts * (size + 2 * PANEL), dtype=torch.float32)
    names = (f"{a}_antiquant_{b}" for a in ("key", "value") for b in ("scale", "offset"))
    arguments = (
        workspace, parts, lengths, requests, query, query_rope, output, group, heads, float(scale),
        *band[sparse_mode], key, key_rope, value, *paging,
        *(None if (x := options.get(name)) is None else x.contiguous() for name in names),
    )  # fmt: skip
    for shares in (SHARES, 0) if split else (1,):
        launch(kernel, tasks * max(shares, 1), shares, *arguments)
    return output, lse
