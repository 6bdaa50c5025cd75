# Exported from notebooks/engine/10_rules.md; last synced as a7caf638c9cc.
"""Users' own logits processors, which expect each request's tokens in a slot on the device."""

from array import array
from functools import cached_property
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample.logits_processor import (
    LogitsContext,
    build_custom_logits_processors,
)

from ascend_ref.device.base import Device
from ascend_ref.device.transfer import Transfer
from ascend_ref.requests import Request, Requests, Row
from ascend_ref.sampling import Edit


class Mirrored:
    """An int32 array on the host (`np`) and on the device (`gpu`), named as vLLM names them."""

    def __init__(self, shape: tuple[int, ...], device: Device) -> None:
        self.np, self.device = np.zeros(shape, np.int32), device

    @cached_property
    def gpu(self) -> Tensor:  # lazy, since most engines have no processor to read it
        return torch.zeros(self.np.shape, dtype=torch.int32, device=self.device.type)


class CustomProcessors:
    """Also the request state that vLLM hands to each processor, hence the attributes' names."""

    def __init__(self, config: VllmConfig, device: Device) -> None:
        self.device = torch.device(device.type)
        self.vocab_size = config.model_config.get_vocab_size()
        slots = self.max_num_reqs = config.scheduler_config.max_num_seqs
        self.all_token_ids = Mirrored((slots, config.model_config.max_model_len), device)
        self.lengths = [Mirrored((slots,), device) for _ in range(3)]
        self.prompt_len, self.prefill_len, self.total_len = self.lengths
        self.slots: dict[Request, int] = {}
        self.active: set[int] = set()  # the slots that some processor wants to edit
        wanted = config.model_config.logits_processors or ()
        self.processors = build_custom_logits_processors(config, cast(Any, self), False, wanted)

    def admit(self, row: Row, requests: Requests) -> None:
        self.slots = {old: slot for old, slot in self.slots.items() if requests.get(old.id) is old}
        request = row.request
        slot = self.slots[request] = min(set(range(self.max_num_reqs)) - set(self.slots.values()))
        self.prompt_len.np[slot], self.prefill_len.np[slot] = (
            request.prompt_length,
            row.position + 1,
        )
        self.total_len.np[slot] = 0
        wants = [processor.add_request(slot, request.params) for processor in self.processors]
        self.active = self.active | {slot} if any(wants) else self.active - {slot}

    def plan(self, rows: list[Row], requests: Requests, transfer: Transfer) -> Edit | None:
        if not self.processors:
            return None
        groups = [list(group) for _, group in groupby(rows, key=lambda row: row.request)]
        arrivals = [group[0] for group in groups if group[0].request not in self.slots]
        for row in arrivals:
            self.admit(row, requests)
        slots = [self.slots[group[0].request] for group in groups]

        places, tokens, width = array("q"), array("i"), self.all_token_ids.np.shape[1]
        for slot, ((request, position), *_) in zip(slots, groups, strict=True):
            known, self.total_len.np[slot] = int(self.total_len.np[slot]), position + 1
            places.extend(range(slot * width + known, slot * width + position + 1))
            tokens += request.tokens[known : position + 1]
        self.all_token_ids.np.put(places, tokens)
        news = transfer.stage(places, np.int64), transfer.stage(tokens)
        lengths = transfer.stage([length.np for length in self.lengths])
        layout = {
            "idx_mapping": transfer.stage(slots),
            "expanded_idx_mapping": transfer.stage([self.slots[row.request] for row in rows]),
            "expanded_local_pos": transfer.stage([i for g in groups for i in range(len(g))]),
            "pos": transfer.stage([row.position for row in rows], np.int64),
        }

        def edit(logits: Tensor, fed: Tensor) -> Tensor:
            self.all_token_ids.gpu.view(-1).scatter_(0, news[0](), news[1]())
            for length, values in zip(self.lengths, lengths(), strict=True):
                length.gpu.copy_(values)
            context = LogitsContext(
                idx_mapping_np=np.array(slots, np.int32),
                seq_lens_upper_bound_np=np.array([g[-1].position + 1 for g in groups], np.int32),
                input_ids=fed,
                **{name: staged() for name, staged in layout.items()},
            )
            for processor in self.processors:
                if arrivals:
                    processor.apply_staged_writes()
                if self.active.intersection(slots):
                    logits = processor.apply(logits, context)
            return logits.contiguous()

        return edit
