# Exported from notebooks/features/01_structured_outputs.md; last synced as 1d16e308182c.
"""Structured outputs: forbid, on the device, the tokens that a request's grammar rejects."""

from functools import cache

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from vllm.v1.core.sched.output import GrammarOutput

from ascend_ref.device.transfer import Transfer
from ascend_ref.requests import Share


def align(shares: list[Share], grammar: GrammarOutput) -> npt.NDArray[np.int32]:
    """One packed mask for each row of logits. A row without a grammar allows everything."""
    masks, ids = grammar.grammar_bitmask, grammar.structured_output_request_ids
    stride = len(masks) // len(ids)  # room for every draft, however many were made
    firsts = {request_id: index * stride for index, request_id in enumerate(ids)}
    aligned = np.full((sum(share.rows for share in shares), masks.shape[1]), -1, np.int32)
    row = 0
    for share in shares:
        if (first := firsts.get(share.request.id)) is not None:
            aligned[row : row + share.rows] = masks[first : first + share.rows]
        row += share.rows
    return aligned


@cache
def single_bits(device: torch.device) -> Tensor:
    return torch.from_numpy(np.int32(1) << np.arange(32, dtype=np.int32)).to(device)


def apply_grammar(
    logits: Tensor, shares: list[Share], grammar: GrammarOutput, transfer: Transfer
) -> None:
    packed = transfer.stage(align(shares, grammar))
    transfer.send()
    forbidden = (packed()[:, :, None] & single_bits(logits.device)) == 0
    logits.masked_fill_(forbidden.flatten(1)[:, : logits.shape[1]], -torch.inf)
