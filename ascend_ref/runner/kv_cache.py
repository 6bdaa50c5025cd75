# Exported from notebooks/engine/08_worker.md; last synced as 72ceec2a9df3.
"""How large the KV cache may be, and its memory."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import cast

import torch
from vllm.config import VllmConfig

from ascend_ref.device.base import Device
from ascend_ref.layers.attention import PagedAttention
from ascend_ref.runner.forward import Forward
from ascend_ref.sampling.logprobs import PROMPT_ROWS

SAMPLER_COPIES = 6  # float32 tensors as large as the logits that sampling may hold at once


def most_blocks(layers: Sequence[PagedAttention], block_size: int) -> int:
    """The operator counts the elements of one layer's keys in 32 bits."""
    return (2**31 - 1) // max(block_size * each.num_kv_heads * each.head_size for each in layers)


def allocate(
    groups: Sequence[Sequence[PagedAttention]], blocks: int, config: VllmConfig, device: Device
) -> int:
    """Give the layers a cache of `blocks` blocks. Returns the bytes of one block.

    A block belongs to one group at a time, so the n-th layers of all groups share their memory.
    """
    block_size, dtype = config.cache_config.block_size, cast(torch.dtype, config.model_config.dtype)
    block_bytes = 0
    for row in zip_longest(*groups):
        layers: list[PagedAttention] = [layer for layer in row if layer]
        if blocks > (most := most_blocks(layers, block_size)):
            raise ValueError(
                f"A card's attention takes at most {most:,} blocks of this model, not {blocks:,}. "
                "Lower kv_cache_memory_bytes or num_gpu_blocks_override"
            )
        pages = [math.prod(layer.cache_shape(1, block_size)) for layer in layers]
        memory = device.zeros((blocks * max(pages),), layers[0].cache_dtype or dtype)
        for layer, page in zip(layers, pages, strict=True):
            layer.bind(memory.view(layer.cache_shape(len(memory) // page, block_size)))
        block_bytes += memory.nbytes // blocks
    return block_bytes


def cache_bytes(
    config: VllmConfig, forwards: list[Forward], layers: list[PagedAttention], reserved: int
) -> int:
    """Profile the largest step of each model, and return what is left for the cache."""
    forward = forwards[0]
    device, cache, scheduler = forward.device, config.cache_config, config.scheduler_config
    spans = forward.dummy(scheduler.max_num_batched_tokens)
    batch = forward.lay_out(spans)
    allocate([layers], len(spans) + 1, config, device)
    activations = sum(
        device.peak_bytes(partial(each.call, each.upload(batch))) for each in forwards
    )
    block_bytes = allocate([layers], 1, config, device)

    graph_pool = activations * max(forward.plan.sizes, default=0) // batch.size
    rows = max(scheduler.max_num_seqs * (1 + config.num_speculative_tokens), PROMPT_ROWS)
    sampler = SAMPLER_COPIES * 4 * rows * config.model_config.get_vocab_size()
    working = activations + graph_pool + sampler + reserved

    if wanted := cache.kv_cache_memory_bytes:
        if wanted > (free := device.spare_bytes(1.0) - working):
            raise ValueError(
                f"kv_cache_memory_bytes is {wanted:,}, but only {max(free, 0):,} bytes are free "
                "after the model and its activations. Lower it, or max_num_batched_tokens"
            )
        return wanted
    spare = max(device.spare_bytes(cache.resolved_gpu_memory_utilization) - working, 0)
    fewest = min(Counter(layer.window for layer in layers).values())  # no group is smaller
    spare = min(spare, most_blocks(layers, cache.block_size) * block_bytes * fewest // len(layers))
    if cache.gpu_memory_utilization is not None:
        return spare
    lookahead = -(-config.num_lookahead_tokens // cache.block_size)
    return device.default_cache_bytes(spare, (forward.width + lookahead + 2) * block_bytes)
