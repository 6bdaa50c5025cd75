# Exported from notebooks/features/01_structured_outputs.md; last synced as 6c74d50e2145.
"""Structured outputs: forbid, on the device, the tokens that a request's grammar rejects."""

import numpy as np
import numpy.typing as npt
from torch import Tensor
from vllm.v1.core.sched.output import GrammarOutput

from ascend_ref import ops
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


def apply_grammar(
    logits: Tensor, shares: list[Share], grammar: GrammarOutput, transfer: Transfer
) -> None:
    packed = transfer.stage(align(shares, grammar))
    transfer.send()
    ops.forbid(logits, packed())
