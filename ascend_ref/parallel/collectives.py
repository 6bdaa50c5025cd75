# Exported from notebooks/scaling/01_tensor_parallelism.md; last synced as ae97db2571bd.
"""The collectives that vLLM's layers call, in a form that both kinds of graph can record."""

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from ascend_ref.host.launch import RECORDING


class Collectives(DeviceCommunicatorBase):
    def launch(self, collective: Callable[..., object], *tensors: Tensor) -> None:
        """An ACL graph records HCCL's kernels like any others. The host's has to be told."""
        if RECORDING.graph is None:
            collective(*tensors, group=self.device_group)
        else:
            RECORDING.graph.add_call(collective, tensors, {"group": self.device_group}, [])

    def all_reduce(self, input_: Tensor) -> Tensor:
        self.launch(dist.all_reduce, total := input_.contiguous())
        return total

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        dim %= input_.ndim
        parts = input_.new_empty(self.world_size, *input_.shape)
        self.launch(dist.all_gather_single, parts.flatten(0, 1), input_.contiguous())
        return parts.movedim(0, dim).flatten(dim, dim + 1)

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        whole = input_.movedim(dim, 0).contiguous()
        part = whole.new_empty(len(whole) // self.world_size, *whole.shape[1:])
        self.launch(dist.reduce_scatter_single, part, whole)
        return part.movedim(0, dim).contiguous()


Communicator = Collectives
