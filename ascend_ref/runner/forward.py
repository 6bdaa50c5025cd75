# Exported from notebooks/devices/02_graphs.md; last synced as 20b249b9aaa7.
"""Run one model over a batch: from a graph if one fits, and eagerly otherwise."""

from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import create_forward_context, override_forward_context

from ascend_ref.device.base import Device
from ascend_ref.device.transfer import Staged, Transfer
from ascend_ref.layers.attention import EAGER, Attend, PagedAttention, Paging
from ascend_ref.lora.bank import bank_widths
from ascend_ref.runner.batch import Batch, Span, lay_out, padding
from ascend_ref.runner.graphs import GraphPlan, Recording

Model = Callable[[Tensor, Tensor], Any]  # from ids and positions to hidden states


class Output(NamedTuple):
    ids: Tensor  # the tokens that were fed, those in flight included
    hidden: Any  # whatever the model returns. Rows past the real tokens are padding


class Prepared(NamedTuple):
    batch: Batch
    words: Staged
    recording: Recording[Output] | None


class Forward:
    def __init__(
        self, config: VllmConfig, device: Device, model: Model, layers: Sequence[PagedAttention]
    ) -> None:
        self.config, self.device, self.model = config, device, model
        self.block_size = config.cache_config.block_size
        self.width = -(-config.model_config.max_model_len // self.block_size)
        # One query token is documented to ignore a window, so a windowed step always has two.
        self.least_padding = 2 if any(layer.window for layer in layers) else 0
        copies = 1 + len(bank_widths(config.lora_config))
        copies *= 1 + bool(config.speculative_config)
        self.plan = GraphPlan(config, len(layers), copies)
        self.recordings: dict[Hashable, Recording[Output]] = {}

        requests = config.scheduler_config.max_num_seqs
        # An int8 cache is read in place only by single tokens, so its graphs hold nothing else.
        self.by_token = any(layer.cache_dtype == torch.int8 for layer in layers)
        self.most_entries = max([requests + self.block_size, *self.plan.sizes * self.by_token])
        self.base = -(-requests // 8) * 8
        self.most_tokens = max(
            [config.scheduler_config.max_num_batched_tokens + 2, *self.plan.sizes]
        )
        self.regroup([[]] if any(layer.paged for layer in layers) else [])

    def regroup(self, groups: list[list[str]]) -> None:
        """Name the layers that share each block table. A single group needs no names."""
        self.groups = groups
        paging = len(groups) * (self.most_tokens + self.most_entries * self.width)
        words = self.base + 3 * self.most_tokens + paging
        self.inputs = torch.zeros(words, dtype=torch.int32, device=self.device.type)
        self.lay_out = partial(
            lay_out, block_size=self.block_size, groups=len(groups), base=self.base
        )

    def feed(self, sampled: Tensor) -> None:
        """Leave a step's samples where the next step's `in_flight` tokens will look for them."""
        self.inputs[: len(sampled)].copy_(sampled)

    def prepare(
        self, spans: list[Span], transfer: Transfer, *, decoding: bool, variant: Hashable = None
    ) -> Prepared:
        tokens = sum(len(span.tokens) for span in spans)
        choice = self.plan.choose(tokens + self.least_padding, decoding)
        recording = self.recordings.get((choice, variant))
        if choice and recording:
            batch = self.pad(spans, choice[1] - tokens, choice[1])
        else:
            batch = self.lay_out(spans + padding(self.least_padding, self.least_padding))
        return Prepared(batch, transfer.stage(batch.words), recording)

    def pad(self, spans: list[Span], count: int, size: int) -> Batch:
        """A batch in the fixed shape of the graph for `size` tokens."""
        if self.by_token:
            spans = [
                Span(tokens[at : at + 1], start + at, blocks)
                for tokens, start, blocks in spans
                for at in range(len(tokens))
            ]
        spans = spans + padding(count, max(self.least_padding, 1))
        entries = min(size, self.most_entries)
        return self.lay_out(spans, width=self.width, entries=entries)

    def run(self, prepared: Prepared) -> Output:
        batch, words, recording = prepared
        self.inputs[self.base : self.base + len(batch.words)].copy_(words())
        if recording:
            return recording.replay(batch.query_ends, batch.kv_lengths)
        return self.call(batch)

    def paging(self, batch: Batch, attend: Attend) -> Paging | dict[str, Paging]:
        """What attention is told: one thing for all layers, or one for each layer by name."""
        size, width = batch.size, batch.width
        words = self.inputs[self.base + 3 * size : self.base + len(batch.words)]
        if not self.groups:
            return Paging(words, words, batch.query_ends, batch.kv_lengths, attend)
        pagings = [
            Paging(
                part[:size], part[size:].view(-1, width), batch.query_ends, batch.kv_lengths, attend
            )
            for part in words.chunk(len(self.groups))
        ]
        if len(pagings) == 1:
            return pagings[0]
        return {name: p for p, names in zip(pagings, self.groups, strict=True) for name in names}

    def call(self, batch: Batch, attend: Attend = EAGER) -> Output:
        size = batch.size
        sources, positions = self.inputs[self.base + size :][: 2 * size].view(2, size)
        ids = self.inputs.index_select(0, sources)
        with override_forward_context(
            create_forward_context(self.paging(batch, attend), self.config)
        ):
            return Output(ids, self.model(ids, positions))

    def dummy(self, tokens: int) -> list[Span]:
        """Prompts that fill blocks 1, 2, 3 and so on, for use before any request exists."""
        most = min(self.block_size, self.config.model_config.max_model_len)
        lengths = [min(most, tokens - done) for done in range(0, tokens, most)]
        return [
            Span(array("i", [0] * length), 0, [array("i", [block])] * len(self.groups))
            for block, length in enumerate(lengths, 1)
        ]

    def upload(self, batch: Batch) -> Batch:
        self.inputs[self.base : self.base + len(batch.words)].copy_(torch.from_numpy(batch.words))
        return batch

    def capture(self, variant: Hashable = None) -> None:
        """Record every planned graph of the model as it now behaves, under the name `variant`."""
        for size in reversed(self.plan.sizes):  # largest first: the rest then fit in its memory
            if size < self.least_padding:
                continue
            spare = min(size, self.block_size)
            batch = self.pad(self.dummy(size - spare), spare, size)
            for kind in self.plan.kinds:
                self.recordings[(kind, size), variant] = Recording(
                    self.device,
                    partial(self.call, self.upload(batch)),
                    piecewise=kind == CUDAGraphMode.PIECEWISE,
                )
