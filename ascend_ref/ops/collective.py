# Exported from notebooks/scaling/01_tensor_parallelism.md; last synced as d7af5740f25e.
"""Launch one of torch.distributed's collectives, so that either kind of graph can record it."""

from collections.abc import Callable

from torch import Tensor

from ascend_ref.host.launch import RECORDING


def launch(collective: Callable[..., object], *tensors: Tensor, group: object) -> None:
    if RECORDING.graph is None:
        collective(*tensors, group=group)
    else:
        RECORDING.graph.add_call(collective, tensors, {"group": group}, [])
