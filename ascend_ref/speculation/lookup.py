# Exported from notebooks/features/05_lookup_drafters.md; last synced as 9758133e9d68.
"""Drafters that copy: they find the latest tokens in earlier text, and guess what followed."""

from array import array
from collections import OrderedDict
from itertools import cycle, islice
from typing import NamedTuple
from zlib import crc32

import numpy as np
from torch import nn
from vllm.config import VllmConfig

from ascend_ref.device.base import Device
from ascend_ref.requests import Request, Share
from ascend_ref.speculation.drafter import Drafter


class Match(NamedTuple):
    length: int
    sequel: list[int]


NO_MATCH = Match(0, [])


def longest_match(tokens: "array[int]", shortest: int, longest: int, count: int) -> Match:
    """The `count` tokens after the latest earlier occurrence of the longest possible suffix."""
    data, size = tokens.tobytes(), tokens.itemsize
    length, end, stop = shortest - 1, 0, len(data) - size
    while length < longest and (at := data.rfind(data[-size * (length + 1) :], 0, stop)) >= 0:
        stop = at + size * (length + 1)
        if at % size:
            stop -= 1
        else:
            length, end = length + 1, stop // size
    # A sequel that runs into the present is a loop, so it goes round again.
    return Match(length, list(islice(cycle(tokens[end : end + count]), count))) if end else NO_MATCH


class Ngram(Drafter):
    def __init__(self, config: VllmConfig, device: Device, target: nn.Module) -> None:
        options = config.speculative_config
        assert options and options.prompt_lookup_min and options.prompt_lookup_max
        self.window = options.prompt_lookup_min, options.prompt_lookup_max

    def propose(self, shares: list[Share], wanted: dict[Request, int]) -> dict[Request, list[int]]:
        return {
            request: longest_match(request.tokens, *self.window, count).sequel
            for request, count in wanted.items()
        }


class Corpus:
    """The newest answers, within a budget of tokens and of answers."""

    def __init__(self, most_tokens: int, most_answers: int, depth: int) -> None:
        self.most_tokens, self.most_answers, self.depth = most_tokens, most_answers, depth
        self.widths = sorted({min(width, depth) for width in (2, 4, 8, 16)})
        self.answers: OrderedDict[int, array[int]] = OrderedDict()  # by serial number, from 1
        self.serial = self.tokens = 0
        self.places = np.zeros((min(4 * most_tokens, 1 << 22) + 1, 2), np.uint32)  # serial, end

    def slot(self, run: "array[int]") -> int:
        return crc32(run) % len(self.places)

    def add(self, answer: "array[int]") -> None:
        if not (self.most_tokens and self.most_answers):
            return
        answer, self.serial = answer[-self.most_tokens :], self.serial + 1
        self.answers[self.serial] = answer
        self.tokens += len(answer)
        while self.tokens > self.most_tokens or len(self.answers) > self.most_answers:
            self.tokens -= len(self.answers.popitem(last=False)[1])
        for width in self.widths:
            for end in range(width, len(answer)):
                self.places[self.slot(answer[end - width : end])] = self.serial, end

    def match(self, tokens: "array[int]", count: int) -> Match:
        best = NO_MATCH
        for width in self.widths if self.answers else ():
            serial, end = self.places[self.slot(tokens[-width:])].tolist()
            if answer := self.answers.get(serial):
                length, most = 0, min(self.depth, end, len(tokens))
                while length < most and answer[end - 1 - length] == tokens[-1 - length]:
                    length += 1
                if length >= width and length > best.length:
                    best = Match(length, answer[end : end + count].tolist())
        return best


class Suffix(Drafter):
    def __init__(self, config: VllmConfig, device: Device, target: nn.Module) -> None:
        options = config.speculative_config
        assert options is not None
        depth = options.suffix_decoding_max_tree_depth
        self.window = min(2, depth), depth
        self.corpus = Corpus(
            options.suffix_decoding_corpus_tokens,
            options.suffix_decoding_max_cached_requests,
            depth,
        )

    def propose(self, shares: list[Share], wanted: dict[Request, int]) -> dict[Request, list[int]]:
        guesses = {}
        for request, count in wanted.items():
            own = longest_match(request.tokens, *self.window, count)
            other = self.corpus.match(request.tokens, count)
            guesses[request] = other.sequel if other.length > own.length else own.sequel
        return guesses

    def retire(self, request: Request) -> None:
        self.corpus.add(request.tokens[request.prompt_length :])
