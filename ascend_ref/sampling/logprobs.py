# Exported from notebooks/engine/11_logprobs.md; last synced as e8a8ce03fbcb.
"""Logprobs of sampled tokens and of prompts."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors

from ascend_ref import ops
from ascend_ref.device.transfer import Transfer
from ascend_ref.ops.ranking import likeliest
from ascend_ref.requests import Request, Row, Share

Scorer = Callable[[Tensor, Tensor], LogprobsTensors]  # from logits and the chosen tokens
PROMPT_ROWS = 128  # a prompt is scored this many tokens at a time


def score(
    logits: Tensor, chosen: Tensor, top: int, mode: str, named: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The ids and scores of each row's chosen token and its `top` best, and the chosen's rank.

    Where `named` [rows, top] is not negative, that token is scored in place of the best.
    """
    chosen = chosen.long()[:, None]
    ranks, peak, spread = ops.standing(logits, chosen[:, 0])
    others = likeliest(logits, top) if top else chosen[:, :0]
    if named is not None:
        others = torch.where(named < 0, others, named)
    ids = torch.cat([chosen, others], dim=1)
    scores = logits.gather(1, ids).float()
    if not mode.endswith("logits"):
        scores = scores - peak - spread
    scores.masked_fill_(scores.isnan(), -torch.inf)  # from a row with every token masked
    return ids.int(), scores, ranks


def plan_logprobs(rows: list[Row], transfer: Transfer, mode: str, vocab: int) -> Scorer | None:
    params = [row.request.params for row in rows]
    counts = [count for p in params if (count := p.num_logprobs) is not None]
    if not counts:
        return None
    top, named = vocab if -1 in counts else min(max(counts), vocab), None
    if any(p.logprob_token_ids for p in params):
        table = np.full((len(rows), top), -1)
        for line, p in zip(table, params, strict=True):
            wanted = (p.logprob_token_ids or [])[:top]
            line[: len(wanted)] = wanted
        named = transfer.stage(table, np.int64)

    def scorer(logits: Tensor, chosen: Tensor) -> LogprobsTensors:
        ids, scores, ranks = score(logits, chosen, top, mode, named() if named else None)
        return LogprobsTensors(transfer.fetch(ids), transfer.fetch(scores), transfer.fetch(ranks))

    return scorer


class PromptScores:
    """The prompt tokens that one step must score, each from the hidden state before it."""

    def __init__(self, shares: list[Share], transfer: Transfer, mode: str, vocab: int) -> None:
        self.transfer, self.mode, self.vocab = transfer, mode, vocab
        self.jobs, offset = [], 0
        for request, start, end, _ in shares:
            # A request that was preempted after its prompt has already delivered its scores.
            fresh = len(request.tokens) == request.prompt_length
            if fresh and request.params.prompt_logprobs is not None:
                first = max(start, request.params.prompt_logprob_start or 0)
                targets = transfer.stage(request.tokens[first + 1 : end + 1])
                self.jobs.append((request, offset + first - start, targets, end))
            offset += end - start

    def compute(
        self, hidden: Tensor, compute_logits: Callable[[Tensor], Tensor]
    ) -> list[tuple[Request, list[LogprobsTensors]]]:
        """Score them, and return the requests whose prompts are now complete."""
        complete = []
        for request, row, staged, end in self.jobs:
            targets, top = staged(), request.params.prompt_logprobs or 0
            top, count = self.vocab if top == -1 else min(top, self.vocab), len(targets)
            results = (
                self.transfer.landing(count, 1 + top, dtype=torch.int32),
                self.transfer.landing(count, 1 + top, dtype=torch.float32),
                self.transfer.landing(count, dtype=torch.int32),
            )
            for done in range(0, count, PROMPT_ROWS):
                chosen = targets[done : done + PROMPT_ROWS]
                states = hidden[row + done : row + done + len(chosen)]
                found = score(compute_logits(states), chosen, top, self.mode)
                for result, part in zip(results, found, strict=True):
                    result[done : done + PROMPT_ROWS].copy_(part, non_blocking=True)
            request.prompt_logprobs += [LogprobsTensors(*results)] if count else []
            if end == request.prompt_length and request.prompt_logprobs:
                complete.append((request, request.prompt_logprobs))
                request.prompt_logprobs = []
        return complete
