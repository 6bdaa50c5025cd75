# Exported from notebooks/scaling/01_tensor_parallelism.md; last synced as 0e05f6b7de49.
"""The collectives that vLLM's layers call."""

import torch.distributed as dist
from torch import Tensor
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from ascend_ref.ops.collective import launch


class Collectives(DeviceCommunicatorBase):
    def all_reduce(self, input_: Tensor) -> Tensor:
        launch(dist.all_reduce, total := input_.contiguous(), group=self.device_group)
        return total

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        dim %= input_.ndim
        parts = input_.new_empty(self.world_size, *input_.shape)
        flat = parts.flatten(0, 1)
        launch(dist.all_gather_single, flat, input_.contiguous(), group=self.device_group)
        return parts.movedim(0, dim).flatten(dim, dim + 1)

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        whole = input_.movedim(dim, 0).contiguous()
        part = whole.new_empty(len(whole) // self.world_size, *whole.shape[1:])
        launch(dist.reduce_scatter_single, part, whole, group=self.device_group)
        return part.movedim(0, dim).contiguous()
