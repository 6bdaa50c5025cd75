# Exported from notebooks/engine/09_sampling.md; last synced as cadfe3f6b539.
"""Plan a batch's sampling on the host, then carry it out on the device."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.outputs import LogprobsTensors

from ascend_ref import ops
from ascend_ref.device.base import Device
from ascend_ref.device.transfer import Staged, Transfer
from ascend_ref.requests import Requests, Row
from ascend_ref.sampling import Edit, filters, rules
from ascend_ref.sampling.logprobs import Scorer, plan_logprobs
from ascend_ref.sampling.processors import CustomProcessors


def uniforms(rows: list[Row]) -> npt.NDArray[np.float32]:
    """One number in [0, 1) a row: a hash of its request's seed and its place in the output."""
    seeds = np.array([row.request.seed for row in rows], dtype=np.uint64)
    places = np.array([row.generated for row in rows], dtype=np.uint64)
    bits = scramble(scramble(seeds) + places)
    return (bits >> 40).astype(np.float32) / np.float32(1 << 24)


def scramble(x: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """SplitMix64 (Steele, Lea and Flood, 2014), whose state advances by a constant."""
    x = (x + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return np.asarray(x ^ (x >> 31), np.uint64)


class SamplingPlan(NamedTuple):
    edits: list[Edit]
    uniform: Staged | None  # one for each row, and negative for a greedy one
    all_random: bool
    scorer: Scorer | None


class Sampler:
    def __init__(self, config: VllmConfig, device: Device) -> None:
        self.vocab = config.model_config.get_vocab_size()
        self.mode = config.model_config.logprobs_mode
        self.custom = CustomProcessors(config, device)
        self.needs_history = bool(self.custom.processors)

    def plan(self, rows: list[Row], requests: Requests, transfer: Transfer) -> SamplingPlan:
        """Stage all that the rows need. No token of this step or the last has to be known."""
        if not rows:
            return SamplingPlan([], None, False, None)
        edits = [
            rules.allowed(rows, transfer),
            rules.bias(rows, transfer),
            rules.penalties(rows, transfer),
            rules.bad_words(rows, transfer),
            rules.min_tokens(rows, transfer),
            self.custom.plan(rows, requests, transfer),
        ]
        random, uniform = [filters.is_random(row) for row in rows], None
        if any(random):
            edits.append(filters.temperature(rows, transfer))
            edits.append(filters.min_p(rows, transfer))
            edits.append(filters.top_k_top_p(rows, transfer, self.vocab))
            uniform = transfer.stage(np.where(random, uniforms(rows), -1), np.float32)
        scorer = plan_logprobs(rows, transfer, self.mode, self.vocab)
        return SamplingPlan([edit for edit in edits if edit], uniform, all(random), scorer)

    def sample(
        self, raw: Tensor, fed: Tensor, plan: SamplingPlan
    ) -> tuple[Tensor, LogprobsTensors | None]:
        """One int32 token for each row of logits, and the download of their logprobs."""
        logits = raw
        if plan.edits or plan.uniform:
            logits = raw.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for edit in plan.edits:
            logits = edit(logits, fed[: len(raw)])

        if plan.uniform is None:
            tokens = ops.argmax(logits)
        elif plan.all_random:
            tokens = ops.draw(logits, plan.uniform())
        else:
            drawn = ops.draw(logits, plan.uniform().clamp(min=0))
            tokens = torch.where(plan.uniform() < 0, ops.argmax(logits), drawn)

        scored = logits if self.mode.startswith("processed") else raw
        return tokens, plan.scorer(scored, tokens) if plan.scorer else None
