# Exported from notebooks/features/15_reproducible.md; last synced as 7814ad80ac58.
"""The options under which `VLLM_BATCH_INVARIANT=1` could not keep its promise."""

from vllm import envs
from vllm.config import VllmConfig

from ascend_ref.limits import Limit


def limits(config: VllmConfig) -> list[Limit]:
    """Rows for the table of refused options."""
    if not envs.VLLM_BATCH_INVARIANT:
        return []
    why, parallel = "VLLM_BATCH_INVARIANT cannot hold", config.parallel_config
    rows: list[Limit] = [
        ("parallel_config.tensor_parallel_size", [1, 2], f"{why} in a sum over more ranks"),
        ("model_config.runner_type", ["generate"], f"{why} in a pooler"),
        ("model_config.head_dtype", [config.model_config.dtype], f"{why} in torch's product"),
    ]
    if config.model_config.is_moe and parallel.data_parallel_size > 1:
        rows += [("parallel_config.data_parallel_size", [1], f"{why} for shared experts")]
    return rows
