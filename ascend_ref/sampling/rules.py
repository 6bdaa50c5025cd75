# Exported from notebooks/engine/10_rules.md; last synced as a9c64caaeb04.
"""Edits to single logits: allowed tokens, biases, penalties, bad words and `min_tokens`.

Each planner lists the entries that it touches, and returns None when there are none.
"""

from array import array
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from ascend_ref.device.transfer import Transfer
from ascend_ref.requests import Row
from ascend_ref.sampling import Edit

HUGE = 1e30  # as good as infinite, yet finite after dividing by the lowest temperature


class Entries:
    """Some tokens of each row, as the device sees them."""

    def __init__(self, tokens: Sequence[Collection[int]], transfer: Transfer) -> None:
        lengths = [len(row) for row in tokens]
        parts = [np.array(row if isinstance(row, array) else list(row), np.int32) for row in tokens]
        self.rows = transfer.stage(np.repeat(np.arange(len(tokens)), lengths))
        self.tokens = transfer.stage(np.concatenate(parts))

    def within(self, logits: Tensor) -> Tensor:
        """Their indices in `logits.view(-1)`."""
        return self.rows().long() * logits.shape[1] + self.tokens()


def yielding(ban: Edit) -> Edit:
    def edit(logits: Tensor, fed: Tensor) -> Tensor:
        banned = ban(logits.clone(), fed)
        return torch.where(banned.amax(dim=1, keepdim=True) == -torch.inf, logits, banned)

    return edit


def allowed(rows: list[Row], transfer: Transfer) -> Edit | None:
    lists = [row.request.params.allowed_token_ids or () for row in rows]
    if not any(lists):
        return None
    entries = Entries([set(tokens) for tokens in lists], transfer)
    restricted = transfer.stage([bool(tokens) for tokens in lists])

    def edit(logits: Tensor, fed: Tensor) -> Tensor:
        index = entries.within(logits)
        kept = logits.view(-1).index_select(0, index)
        logits.masked_fill_(restricted()[:, None] > 0, -torch.inf)
        return logits.view(-1).scatter_(0, index, kept).view_as(logits)

    return yielding(edit) if any(row.request.params.structured_outputs for row in rows) else edit


def bias(rows: list[Row], transfer: Transfer) -> Edit | None:
    biases = [row.request.params.logit_bias or {} for row in rows]
    if not any(biases):
        return None
    entries = Entries(biases, transfer)
    values = np.clip([value for row in biases for value in row.values()], -HUGE, HUGE)
    amounts = transfer.stage(values, np.float32)
    return lambda logits, fed: add(logits, entries.within(logits), amounts())


def add(logits: Tensor, index: Tensor, amounts: Tensor) -> Tensor:
    return logits.view(-1).index_add_(0, index, amounts).view_as(logits)


def penalties(rows: list[Row], transfer: Transfer) -> Edit | None:
    params = [row.request.params for row in rows]
    rates = [(p.repetition_penalty, p.frequency_penalty, p.presence_penalty) for p in params]
    if set(rates) == {(1, 0, 0)}:
        return None
    seen, counted = [], []
    for row, rate in zip(rows, rates, strict=True):
        request, fresh = row.request, array("i")
        prompt = request.distinct_prompt if rate[0] != 1 else fresh
        output = (
            request.tokens[request.prompt_length : row.position] if rate != (1, 0, 0) else fresh
        )
        seen.append(prompt + output)
        counted.append(np.arange(len(seen[-1])) >= len(prompt))
    counted.append(np.array([row.generated > 0 for row in rows]))  # the token being fed
    entries, weights = Entries(seen, transfer), transfer.stage(np.concatenate(counted), np.float32)
    bounded = np.clip(rates, [1 / HUGE, -2, -2], HUGE)
    staged_rates = transfer.stage(bounded, np.float32)

    def edit(logits: Tensor, fed: Tensor) -> Tensor:
        own = torch.arange(len(logits), dtype=torch.int32, device=logits.device)
        at = torch.cat([entries.rows(), own])
        index = at.long() * logits.shape[1] + torch.cat([entries.tokens(), fed])
        counts = add(torch.zeros_like(logits), index, weights()).view(-1).index_select(0, index)
        repetition, frequency, presence = staged_rates().index_select(0, at).unbind(1)
        values = logits.view(-1).index_select(0, index)
        scaled = torch.where(values > 0, values / repetition, values * repetition)
        values = torch.where(values == -torch.inf, values, scaled.clamp(-HUGE, HUGE))
        values -= frequency * counts + presence * counts.clamp(max=1)
        return logits.view(-1).scatter_(0, index, values).view_as(logits)

    return edit


def bad_words(rows: list[Row], transfer: Transfer) -> Edit | None:
    if not any(row.request.params.bad_words_token_ids for row in rows):
        return None
    # A word's last token is banned if the output ends with the rest. We can check all of the
    # rest but the token being fed, so the device checks that one: -1 means "whatever it is".
    words = [
        [
            word
            for word in row.request.params.bad_words_token_ids or ()
            if len(word) - 1 <= row.generated
            and row.request.tokens[row.position + 2 - len(word) : row.position].tolist()
            == word[:-2]
        ]
        for row in rows
    ]
    if not any(words):
        return None
    entries = Entries([[word[-1] for word in row] for row in words], transfer)
    after = transfer.stage([word[-2] if len(word) > 1 else -1 for row in words for word in row])

    def edit(logits: Tensor, fed: Tensor) -> Tensor:
        matches = (after() < 0) | (after() == fed.index_select(0, entries.rows()))
        bans = logits.new_zeros(len(matches)).masked_fill_(matches, -torch.inf)
        return add(logits, entries.within(logits), bans)

    return yielding(edit)


def min_tokens(rows: list[Row], transfer: Transfer) -> Edit | None:
    params = [row.request.params for row in rows]
    stops = [
        p.all_stop_token_ids if p.min_tokens and row.generated < p.min_tokens else ()
        for row, p in zip(rows, params, strict=True)
    ]
    if not any(stops):
        return None
    entries = Entries(stops, transfer)

    def edit(logits: Tensor, fed: Tensor) -> Tensor:
        return logits.view(-1).index_fill_(0, entries.within(logits), -torch.inf).view_as(logits)

    cornered = any(p.structured_outputs or p.allowed_token_ids or p.bad_words for p in params)
    return yielding(edit) if cornered else edit
