# Exported from notebooks/models/01_windows.md; last synced as b79e3672b717.
"""Whether layers with and without a window may have block tables of their own."""

from typing import cast

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig


def wishes(own: dict[str, KVCacheLayerConfig], late_reader: bool) -> dict[str, KVCacheLayerConfig]:
    """What each layer asks of vLLM's planner: its `own` wish, or to free no block early."""
    specs = [cast(AttentionSpec, wish.spec) for wish in own.values()]
    pages = {spec.page_size_bytes for spec in specs}
    divisible = all(max(pages) % page == 0 for page in pages)
    if divisible and len({spec.dtype for spec in specs}) <= 1 and not late_reader:
        return own
    return {name: FullAttentionManager.layer_config(wish.spec) for name, wish in own.items()}
