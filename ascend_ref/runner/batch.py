# Exported from notebooks/engine/06_batches.md; last synced as d3863e88c0d9.
"""Lay a step's tokens end to end, as the integers that the model and attention need."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: "array[int]"
    start: int  # the position of the first
    blocks: Sequence["array[int]"]  # a table for each group of layers. Padding has none


class Batch(NamedTuple):
    words: npt.NDArray[np.int32]  # ids, sources, positions, then each group's slots and table
    size: int  # in tokens, padding included
    width: int  # of the block table
    query_ends: list[int]
    kv_lengths: list[int]


def padding(count: int, first: int = 1) -> list[Span]:
    """`count` tokens that belong to nobody: one span of `first` tokens, then single ones."""
    lengths = [first] + [1] * (count - first) if count else []
    return [Span(array("i", [0] * length), 0, ()) for length in lengths]


def place(spans: Sequence[Span], group: int, block_size: int, width: int) -> "array[int]":
    """The slot of every token, followed by the block table."""
    slots, table, blank, spare_slot = array("i"), array("i"), array("i", bytes(4 * width)), 0
    for tokens, start, tables in spans:
        end, blocks = start + len(tokens), tables[group] if tables else blank
        if not tables:  # no two tokens may share a slot, even padding
            slots.extend(range(spare_slot, spare_slot := spare_slot + end))
        else:
            for index in range(start // block_size, (end - 1) // block_size + 1):
                first, shift = index * block_size, (blocks[index] - index) * block_size
                slots.extend(range(max(start, first) + shift, min(end, first + block_size) + shift))
        table += blocks[:width] + blank[len(blocks) :]
    return slots + table


def lay_out(
    spans: Sequence[Span],
    block_size: int,
    *,
    groups: int = 1,
    base: int = 0,
    width: int = 0,
    entries: int = 0,
) -> Batch:
    """`width` and `entries` fix the block table's shape; by default it is as small as can be.

    A token's source is its index in a buffer that holds the last step's `base` samples and
    then these words, so that one gather on the device fills in the tokens still in flight.
    """
    ids, positions, query_ends, kv_lengths = array("i"), array("i"), [], []
    for tokens, start, _ in spans:
        ids += tokens
        positions.extend(range(start, start + len(tokens)))
        query_ends.append(len(ids))
        kv_lengths.append(start + len(tokens))
    size, unused = len(ids), max(entries - len(spans), 0)
    width = width or -(-max(kv_lengths) // block_size)

    sources = array("i", [~token if token < 0 else at for at, token in enumerate(ids, base)])
    words = ids + sources + positions
    for group in range(groups):
        words += place(spans, group, block_size, width)
        words.frombytes(bytes(4 * width * unused))
    query_ends += [size] * unused
    kv_lengths = kv_lengths + [0] * unused if groups else query_ends  # unpaged keys are a total too
    return Batch(np.frombuffer(words, np.int32), size, width, query_ends, kv_lengths)
