# Exported from notebooks/devices/02_graphs.md; last synced as f463b7d1d0ee.
"""An ACL graph whose attention calls can be given new lengths before each replay."""

from typing import Any, NamedTuple

import torch
import torch_npu

from ascend_ref import ops

LENGTHS = ("actual_seq_lengths", "actual_seq_lengths_kv")


def borrow(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, not owned. torch_npu's own graph updates hold their tensors so."""
    alias: torch.Tensor = torch_npu._C._weak_ref_tensor(tensor)
    return alias


class AttentionTask(NamedTuple):
    handle: Any
    updated: Any  # the event that the graph waits for before it runs this task
    args: tuple[torch.Tensor, ...]
    kwargs: dict[str, Any]


class AclGraph:
    def __init__(self, pool: Any, stream: Any, update_stream: Any) -> None:
        self.graph, self.pool = torch_npu.npu.NPUGraph(), pool
        self.stream, self.update_stream = stream, update_stream
        self.tasks: list[AttentionTask] = []
        self.workspace: torch.Tensor | None = None

    def begin(self) -> None:
        self.graph.capture_begin(pool=self.pool)

    def end(self) -> None:
        self.graph.capture_end()
        self.workspace = None  # back to the pool, for the next graph

    def attend(self, query: torch.Tensor, *cache: torch.Tensor, **kwargs: Any) -> None:
        out = kwargs.pop("out")
        if self.workspace is None:  # sized for any lengths, and shared by all layers
            size = torch_npu._npu_fused_infer_attention_score_get_max_workspace
            self.workspace = size(query, *cache, **kwargs)
        kwargs |= {"workspace": borrow(self.workspace), "out": [borrow(out[0]), out[1]]}

        stream, updated = torch_npu.npu.current_stream(), torch_npu.npu.ExternalEvent()
        updated.wait(stream)
        updated.reset(stream)
        torch_npu.npu.graph_task_group_begin(stream)
        ops.npu_fused_infer_attention_score_out(query, *cache, **kwargs)
        handle = torch_npu.npu.graph_task_group_end(stream)
        fixed = {name: value for name, value in kwargs.items() if name not in LENGTHS}
        self.tasks.append(AttentionTask(handle, updated, (borrow(query), *cache), fixed))

    def replay(self, query_ends: list[int], kv_lengths: list[int]) -> None:
        if self.tasks:
            npu, stream = torch_npu.npu, self.update_stream
            attention = torch_npu.npu_fused_infer_attention_score.out
            stream.wait_stream(self.stream)  # the last replay may still be running
            npu.set_stream(stream)
            try:
                for handle, updated, args, kwargs in self.tasks:
                    npu.graph_task_update_begin(stream, handle)
                    attention(
                        *args,
                        actual_seq_lengths=query_ends,
                        actual_seq_lengths_kv=kv_lengths,
                        **kwargs,
                    )
                    npu.graph_task_update_end(stream)
                    updated.record(stream)
            finally:
                npu.set_stream(self.stream)
        self.graph.replay()
