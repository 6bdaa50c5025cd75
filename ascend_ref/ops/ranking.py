# Exported from notebooks/features/15_reproducible.md; last synced as ceee73f30608.
"""The best tokens of each row, with ties that can be made not to depend on how many are wanted."""

import torch
from torch import Tensor

from ascend_ref.host.launch import invariant


def likeliest(logits: Tensor, count: int) -> Tensor:
    """The ids of each row's `count` largest logits, best first."""
    if logits.is_cpu and invariant():  # a card has no float64, and no such promise
        wide = logits.double().clamp(-3e38, 3e38).view(torch.int64)
        logits = wide.bitwise_or_(torch.arange(logits.shape[1])).view(torch.float64)
    return logits.topk(count).indices
