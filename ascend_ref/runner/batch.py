# Exported from notebooks/engine/06_batches.md; last synced as 82a5d0656e36.
"""Lay a step's tokens end to end, as the integers that the model and attention need."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

RESERVED_BLOCK = array("i", [0])  # vLLM gives block 0 to no request


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: "array[int]"
    start: int  # the position of the first
    blocks: "array[int]"


class Batch(NamedTuple):
    words: npt.NDArray[np.int32]  # ids, sources, positions and slots, then the block table
    size: int  # in tokens, padding included
    width: int  # of the block table
    query_ends: list[int]
    kv_lengths: list[int]


def padding(count: int, first: int = 1) -> list[Span]:
    """`count` tokens that belong to nobody: one span of `first` tokens, then single ones."""
    lengths = [first] + [1] * (count - first) if count else []
    return [Span(array("i", [0] * length), 0, RESERVED_BLOCK) for length in lengths]


def lay_out(
    spans: Sequence[Span], block_size: int, *, base: int = 0, width: int = 0, entries: int = 0
) -> Batch:
    """`width` and `entries` fix the block table's shape; by default it is as small as can be.

    A token's source is its index in a buffer that holds the last step's `base` samples and
    then these words, so that one gather on the device fills in the tokens still in flight.
    """
    ids, positions, slots, table = array("i"), array("i"), array("i"), array("i")
    query_ends, kv_lengths, spare_slot = [], [], 0
    width = width or max(len(span.blocks) for span in spans)
    blank = array("i", bytes(4 * width))
    for tokens, start, blocks in spans:
        end = start + len(tokens)
        ids += tokens
        positions.extend(range(start, end))
        if blocks is RESERVED_BLOCK:  # no two tokens may share a slot, even padding
            slots.extend(range(spare_slot, spare_slot := spare_slot + end))
        else:
            for index in range(start // block_size, (end - 1) // block_size + 1):
                first, shift = index * block_size, (blocks[index] - index) * block_size
                slots.extend(range(max(start, first) + shift, min(end, first + block_size) + shift))
        table += blocks[:width] + blank[len(blocks) :]
        query_ends.append(len(ids))
        kv_lengths.append(end)

    size, unused = len(ids), max(entries - len(spans), 0)
    sources = array("i", [~token if token < 0 else at for at, token in enumerate(ids, base)])
    words = np.frombuffer(ids + sources + positions + slots + table + blank * unused, np.int32)
    return Batch(words, size, width, query_ends + [size] * unused, kv_lengths + [0] * unused)
