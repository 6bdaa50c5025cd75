# Exported from notebooks/upkeep/07_upgrade.md; last synced as 07a4ed94b163.
"""Every difference between the vLLM releases in the window. Each leaves when the window moves."""

from typing import Any

from ascend_ref.versions import find_vllm, minor_of

__all__ = ["VLLM_VERSION", "is_runtime_default"]

FOUND = find_vllm()
VLLM_VERSION = minor_of(FOUND.version if FOUND else "") or (0, 0)

if VLLM_VERSION >= (0, 36):
    from vllm.config.utils import is_runtime_default
else:

    def is_runtime_default(value: Any) -> bool:
        """Whether the user left an option unset. Before there was a sentinel, None said so."""
        return value is None
