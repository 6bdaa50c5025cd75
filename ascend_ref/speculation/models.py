# Exported from notebooks/features/06_model_drafters.md; last synced as 528b2f16638c.
"""Drafters that are models: a small relative of the target, or an EAGLE head on top of it."""

from abc import abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

from ascend_ref import ops
from ascend_ref.device.base import Device
from ascend_ref.device.transfer import Transfer
from ascend_ref.layers.attention import PagedAttention
from ascend_ref.quantization.loading import choose_format, load_model
from ascend_ref.quantization.method import QuantizedMethod
from ascend_ref.requests import Request, Share, in_flight
from ascend_ref.runner.batch import Span
from ascend_ref.runner.forward import Forward
from ascend_ref.speculation.drafter import Drafter


def bytes_read(model: nn.Module) -> int:
    """Roughly what one step reads: its matrices, at two bytes a weight or one if quantized."""
    total = 0
    for layer in model.modules():
        size = 1 if isinstance(getattr(layer, "quant_method", None), QuantizedMethod) else 2
        if isinstance(layer, LinearBase):
            total += size * layer.input_size * layer.output_size
        elif isinstance(layer, ParallelLMHead):
            total += size * layer.num_embeddings * layer.embedding_dim
    return total


class ModelDrafter(Drafter):
    prior = (3.0, 1.0)
    lag = 0  # how far its positions trail those of the tokens that it is fed

    def __init__(self, config: VllmConfig, device: Device, target: nn.Module, model: Any) -> None:
        self.config, self.device, self.model = config, device, model
        layers = [layer for layer in model.modules() if isinstance(layer, Attention)]
        self.layers = {f"drafter.{layer.layer_name}": layer for layer in layers}
        attention = [cast(PagedAttention, layer.impl) for layer in layers]
        self.forward = Forward(config, device, self.call, attention)
        self.models, self.forwards = [model], [self.forward]
        self.cost = bytes_read(model) / bytes_read(target)

    @abstractmethod
    def call(self, ids: Tensor, positions: Tensor) -> Tensor: ...

    @abstractmethod
    def catch_up(self, shares: list[Share], drafting: list[Request]) -> Tensor | None:
        """Update the KV cache. Returns the hidden state at the end of each of `drafting`."""

    def choose(self, hidden: Tensor) -> Tensor:
        return ops.argmax(self.model.compute_logits(hidden))

    def capture(self) -> None:
        assert self.config.speculative_config is not None
        if not self.config.speculative_config.enforce_eager:
            self.forward.capture()

    def run(self, spans: list[Span]) -> Tensor:
        prepared = self.forward.prepare(spans, upload := self.transfer.sequel(), decoding=True)
        upload.send()
        return cast(Tensor, self.forward.run(prepared).hidden)

    def select(self, tensor: Tensor, rows: Sequence[int]) -> Tensor:
        index = (upload := self.transfer.sequel()).stage(rows)
        upload.send()
        return tensor.index_select(0, index())

    @torch.inference_mode()
    def propose(self, shares: list[Share], wanted: dict[Request, int]) -> dict[Request, list[int]]:
        self.transfer = Transfer(self.device)  # the last one ended before this step did
        drafting = sorted(wanted, key=lambda request: -wanted[request])
        if (hidden := self.catch_up(shares, drafting)) is None:
            return {}
        passes, active = [], drafting
        while True:
            tokens = self.choose(hidden)
            passes.append(self.transfer.fetch(tokens))
            if not (active := [request for request in active if wanted[request] > len(passes)]):
                break
            self.forward.feed(tokens)
            ahead = len(passes) - 1 - self.lag
            spans = [
                Span(array("i", [in_flight(row)]), len(request.tokens) + ahead, request.blocks)
                for row, request in enumerate(active)
            ]
            hidden = self.run(spans)[: len(active)]
        self.transfer.close()
        self.transfer.wait()
        columns = [tokens.tolist() for tokens in passes]
        return {
            request: [column[row] for column in columns[: wanted[request]]]
            for row, request in enumerate(drafting)
        }


class DraftModel(ModelDrafter):
    def __init__(self, config: VllmConfig, device: Device, target: nn.Module) -> None:
        options, own = config.speculative_config, copy(config)
        assert options is not None
        own.model_config = options.draft_model_config
        own.load_config = options.draft_load_config or config.load_config
        own.quant_config = VllmConfig.get_quantization_config(own.model_config, own.load_config)
        own.compilation_config = copy(config.compilation_config)
        own.compilation_config.static_forward_context = {}  # its layers have the target's names
        choose_format(own)
        super().__init__(own, device, target, load_model(own))
        self.read: WeakKeyDictionary[Request, int] = WeakKeyDictionary()  # tokens in our cache
        self.complete: set[int] = set()

    def call(self, ids: Tensor, positions: Tensor) -> Tensor:
        return cast(Tensor, self.model(input_ids=ids, positions=positions))

    def unread(self, request: Request) -> Iterator[Span]:
        """The tokens that our cache lacks, in spans that each fit a block and a pass."""
        start, size = self.read.get(request, 0), self.forward.block_size
        most = self.config.scheduler_config.max_num_batched_tokens
        while start < len(request.tokens):
            block, end = request.blocks[0][start // size], (start // size + 1) * size
            if block not in self.complete:
                end = min(end, start + most, len(request.tokens))
                yield Span(request.tokens[start:end], start, request.blocks)
                if end % size == 0 and end <= request.computed:
                    self.complete.add(block)
            start = end

    def catch_up(self, shares: list[Share], drafting: list[Request]) -> Tensor | None:
        for request, start, *_ in shares:
            self.complete.difference_update(request.blocks[0][start // self.forward.block_size :])
            self.read[request] = min(self.read.get(request, 0), request.computed)
        limits, size = self.config.scheduler_config, 0
        passes: list[tuple[list[Span], list[int]]] = []  # and the rows that end a request
        for request in drafting:
            for span in self.unread(request):
                size += len(span.tokens)
                if (
                    not passes
                    or size > limits.max_num_batched_tokens
                    or len(passes[-1][0]) == limits.max_num_seqs
                ):
                    passes.append(([], []))
                    size = len(span.tokens)
                passes[-1][0].append(span)
            passes[-1][1].append(size - 1)
        hidden = []
        for spans, rows in passes:
            states = self.run(spans)
            hidden += [self.select(states, rows)] if rows else []
        return torch.cat(hidden) if hidden else None

    def propose(self, shares: list[Share], wanted: dict[Request, int]) -> dict[Request, list[int]]:
        guesses = super().propose(shares, wanted)
        for request, guess in guesses.items():  # the last draft was made, but never fed
            self.read[request] = len(request.tokens) + len(guess) - 1
        return guesses


class Eagle(ModelDrafter):
    lag = 1

    def __init__(self, config: VllmConfig, device: Device, target: nn.Module) -> None:
        options = config.speculative_config
        assert options is not None
        super().__init__(config, device, target, load_eagle_model(target, config))
        if options.uses_aux_hidden_states:
            set_eagle3_aux_hidden_state_layers(target, options)
        rows = max([config.scheduler_config.max_num_batched_tokens + 2, *self.forward.plan.sizes])
        shape = rows, options.draft_model_config.get_hidden_size()
        self.states = device.zeros(shape, cast(torch.dtype, config.model_config.dtype))
        self.layers = {}  # the head's are numbered after the target's, and listed with them
        target.register_forward_hook(self.tap)

    def tap(self, target: nn.Module, inputs: object, output: Any) -> Tensor:
        """Keep what the head needs from a pass of the target, and hand on its hidden states."""
        hidden, layers = output if isinstance(output, tuple) else (output, None)
        states = self.model.combine_hidden_states(torch.cat(layers, dim=1)) if layers else hidden
        self.states[: len(states)].copy_(states)
        return cast(Tensor, hidden)

    def call(self, ids: Tensor, positions: Tensor) -> Tensor:
        hidden, states = self.model(ids, positions, self.states[: len(ids)])
        self.states[: len(ids)].copy_(states)
        return cast(Tensor, hidden)

    def choose(self, hidden: Tensor) -> Tensor:
        if (offsets := getattr(self.model, "draft_id_to_target_id", None)) is None:
            return super().choose(hidden)
        # Mapping one token is cheaper than spreading the logits over the target's vocabulary.
        tokens = ops.argmax(self.model.logits_processor(self.model.lm_head, hidden))
        return tokens + cast(Tensor, offsets.index_select(0, tokens)).int()

    def catch_up(self, shares: list[Share], drafting: list[Request]) -> Tensor | None:
        spans, kept, last, offset = [], array("i"), {}, 0
        for request, start, end, _ in shares:
            tokens = request.tokens[start + 1 : request.computed + 1]
            spans.append(Span(tokens, start, request.blocks))
            kept.extend(range(offset, offset + len(tokens)))
            last[request], offset = len(kept) - 1, offset + end - start
        self.states[: len(kept)].copy_(self.select(self.states, kept))
        hidden = self.run(spans)
        if not (rows := [last[request] for request in drafting]):
            return None
        self.states[: len(rows)].copy_(self.select(self.states, rows))
        return self.select(hidden, rows)
