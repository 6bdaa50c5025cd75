# Exported from notebooks/engine/09_sampling.md; last synced as 56b1f4039c5e.
"""Temperature, min-p, top-k and top-p. Each planner returns None when no row needs it."""

import numpy as np
import torch
from torch import Tensor

from ascend_ref import ops
from ascend_ref.device.transfer import Transfer
from ascend_ref.requests import Row
from ascend_ref.sampling import Edit

LARGEST_K = 1024  # of npu_top_k_top_p


def temperature(rows: list[Row], transfer: Transfer) -> Edit | None:
    values = [row.request.params.temperature if is_random(row) else 1.0 for row in rows]
    if set(values) == {1.0}:
        return None
    divisors = transfer.stage(values, np.float32)
    return lambda logits, fed: logits.div_(divisors()[:, None])


def is_random(row: Row) -> bool:
    return row.request.params.temperature >= 1e-5  # vLLM's line between sampling and greedy


def min_p(rows: list[Row], transfer: Transfer) -> Edit | None:
    values = [row.request.params.min_p for row in rows]
    if not any(values):
        return None
    with np.errstate(divide="ignore"):
        gaps = transfer.stage(np.log(values), np.float32)
    return lambda logits, fed: drop_below(logits, logits.amax(dim=1) + gaps())


def drop_below(logits: Tensor, floors: Tensor) -> Tensor:
    return logits.masked_fill_(logits < floors[:, None], -torch.inf)


def top_k_top_p(rows: list[Row], transfer: Transfer, vocab: int) -> Edit | None:
    ks = [limit if 0 < (limit := row.request.params.top_k) < vocab else 0 for row in rows]
    ps = [row.request.params.top_p for row in rows]
    k = transfer.stage(ks) if any(ks) else None
    p = transfer.stage(ps, np.float32) if min(ps) < 1 else None
    if k and min(ks) > 0 and max(ks) <= LARGEST_K:
        return lambda logits, fed: ops.npu_top_k_top_p(logits, p() if p else None, k())

    def edit(logits: Tensor, fed: Tensor) -> Tensor:
        if k:  # the operator has no way to say "no limit", nor a limit above LARGEST_K
            best = torch.nn.functional.pad(logits.topk(max(ks)).values, (1, 0), value=-torch.inf)
            logits = drop_below(logits, best.gather(1, k().long()[:, None])[:, 0])
        return ops.npu_top_k_top_p(logits, p(), None) if p else logits

    return edit if k or p else None
