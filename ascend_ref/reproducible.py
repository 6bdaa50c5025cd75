# Exported from notebooks/features/12_reproducible.md; last synced as 5d2659fe5ef1.
"""What `VLLM_BATCH_INVARIANT=1` asks of the parts above the operators."""

from collections.abc import Sequence

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig


def limits(config: VllmConfig) -> list[tuple[str, Sequence[object], str]]:
    """Rows for the table of refused options."""
    if not envs.VLLM_BATCH_INVARIANT:
        return []
    why, parallel = "VLLM_BATCH_INVARIANT cannot hold", config.parallel_config
    rows: list[tuple[str, Sequence[object], str]] = [
        ("parallel_config.tensor_parallel_size", [1, 2], f"{why} in a sum over more ranks"),
        ("model_config.runner_type", ["generate"], f"{why} in a pooler"),
        ("model_config.head_dtype", [config.model_config.dtype], f"{why} in torch's product"),
    ]
    if config.model_config.is_moe and parallel.data_parallel_size > 1:
        rows += [("parallel_config.data_parallel_size", [1], f"{why} for shared experts")]
    return rows


def likeliest(logits: Tensor, count: int) -> Tensor:
    """The ids of each row's `count` largest float32 logits, best first."""
    if envs.VLLM_BATCH_INVARIANT and logits.is_cpu:  # a card has no float64, and no such promise
        wide = logits.clamp(-3e38, 3e38).double().view(torch.int64)
        logits = wide.bitwise_or_(torch.arange(logits.shape[1])).view(torch.float64)
    return logits.topk(count).indices
