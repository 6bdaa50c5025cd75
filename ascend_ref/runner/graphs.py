# Exported from notebooks/devices/02_graphs.md; last synced as 712ec0bcce84.
"""Record a forward pass once for each batch size, and choose the recording that fits a step."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig

from ascend_ref import ops
from ascend_ref.device.base import Device
from ascend_ref.layers.attention import Attend

Result = TypeVar("Result")
GRAPH_BUDGET = 1800  # each graph holds one of a card's 2,048 streams; HCCL needs some too


class Recording(Generic[Result]):
    """One graph for the whole pass, or one for each piece between attention calls."""

    def __init__(
        self, device: Device, forward: Callable[[Attend], Result], piecewise: bool
    ) -> None:
        self.device, self.graphs = device, [device.graph()]
        self.between: list[tuple[tuple[Tensor, ...], dict[str, Any]]] = []
        attend = self.cut if piecewise else self.graphs[0].attend
        with device.capturing():
            self.graphs[0].begin()
            try:
                self.result = forward(attend)
            finally:
                self.graphs[-1].end()

    def cut(self, query: Tensor, *cache: Tensor, out: list[Tensor], **kwargs: Any) -> None:
        """Stands in for attention while recording: end one piece and begin the next."""
        self.graphs[-1].end()
        kwargs["out"] = [self.device.borrow(out[0]), out[1]]
        self.between.append(((self.device.borrow(query), *cache), kwargs))
        self.graphs.append(self.device.graph())
        self.graphs[-1].begin()

    def replay(self, query_ends: list[int], kv_lengths: list[int]) -> Result:
        """The result lives in the shared pool: use it before any other graph is replayed."""
        self.graphs[0].replay(query_ends, kv_lengths)
        for (args, kwargs), graph in zip(self.between, self.graphs[1:], strict=True):
            kwargs.update(actual_seq_lengths=query_ends, actual_seq_lengths_kv=kv_lengths)
            ops.npu_fused_infer_attention_score_out(*args, **kwargs)
            graph.replay(query_ends, kv_lengths)
        return self.result


class GraphPlan:
    """Which steps run from a graph, of what kind and padded to what size."""

    def __init__(self, config: VllmConfig, layers: int, copies: int) -> None:
        """`copies` sets of graphs, such as this one, share the card's budget."""
        self.mode = config.compilation_config.cudagraph_mode
        self.most_padding = config.cache_config.block_size  # it must fit the reserved block
        self.kinds = {self.mode.decode_mode(), self.mode.mixed_mode()} - {CUDAGraphMode.NONE}
        sizes = set(config.compilation_config.cudagraph_capture_sizes or ())
        if sizes:  # a verifying step may carry any number of drafts, none included
            sizes.update(range(1, config.num_speculative_tokens + 1))
        cost = sum(layers + 1 if kind == CUDAGraphMode.PIECEWISE else 1 for kind in self.kinds)
        self.sizes = thin(sorted(sizes), GRAPH_BUDGET // (cost * copies)) if cost else []

    def choose(self, tokens: int, decoding: bool) -> tuple[CUDAGraphMode, int] | None:
        kind = self.mode.decode_mode() if decoding else self.mode.mixed_mode()
        index = bisect_left(self.sizes, tokens)
        if kind == CUDAGraphMode.NONE or index == len(self.sizes):
            return None
        size = self.sizes[index]
        return (kind, size) if size - tokens + 2 <= self.most_padding else None


def thin(sizes: list[int], count: int) -> list[int]:
    """At most `count` of the sizes, evenly spread, from the largest down to the smallest."""
    picks = np.linspace(len(sizes) - 1, 0, min(count, len(sizes))).round()
    return sorted(sizes[int(pick)] for pick in picks)
