# Exported from notebooks/features/15_reproducible.md; last synced as 29443f0c00d0.
"""The torch operations whose result for one row cannot depend on the other rows."""

from typing import Any

MOVES = "_to_copy arange cat clone constant_pad_nd copy embedding fill flip full gather index"
MOVES += " index_copy index_put index_select masked_fill new_zeros repeat scatter stack where"
MOVES += " zero zeros zeros_like"
EXACT = "abs add bitwise_and bitwise_not bitwise_or clamp clamp_min div eq floor_divide ge gt le"
EXACT += " lt maximum minimum mul ne neg reciprocal relu remainder round rsqrt sqrt sub"
BY_ROW = "_log_softmax _softmax amax argmax mean native_layer_norm sum topk"
STEADY = {*MOVES.split(), *EXACT.split(), *BY_ROW.split()}


def require_steady(func: Any, args: Any) -> None:
    name = func.overloadpacket.__name__.removesuffix("_")
    if name not in STEADY and not (name == "pow" and isinstance(args[1], int) and args[1] == 2):
        raise ValueError(
            f"VLLM_BATCH_INVARIANT cannot hold for this model: it calls torch's {name}, whose "
            "result for a token may depend on the rest of the batch"
        )
