# Exported from notebooks/scaling/01_tensor_parallelism.md; last synced as dc6e75a4a0a7.
"""Give a worker its device, and introduce it to the other ranks."""

import atexit
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import TypeVar

import torch
from vllm.config import ParallelConfig
from vllm.distributed import (
    GroupCoordinator,
    destroy_distributed_environment,
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    get_ep_group,
    get_pp_group,
    get_tp_group,
    get_world_group,
    init_distributed_environment,
)
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids

from ascend_ref.device.base import Device
from ascend_ref.device.choice import DeviceError

Value = TypeVar("Value")


def device_index(config: ParallelConfig, local_rank: int) -> int:
    """The number by which this process's runtime knows the rank's card."""
    place = config.get_local_gpu_index(local_rank)  # after the replicas before it
    if (assigned := config.assigned_physical_gpu_ids) is not None:  # by vLLM, Ray or --device-ids
        set_assigned_physical_gpu_ids(assigned)
        if len(assigned) == config.local_world_size:  # these are this replica's alone
            place = local_rank
    try:
        return current_platform.logical_device_id_to_visible_device_id(place)
    except IndexError:
        raise DeviceError(
            f"This machine has at least {place + 1} ranks, but ASCEND_RT_VISIBLE_DEVICES or "
            "--device-ids names fewer devices. Each rank needs its own"
        ) from None


def gather(value: Value, groups: Sequence[GroupCoordinator] = ()) -> list[Value]:
    """`value` from every rank of this engine, or of `groups`. It travels between the CPUs."""
    values = [value]
    for group in groups or (get_tp_group(), get_pp_group()):
        if group.world_size > 1:
            lists = [values] * group.world_size
            torch.distributed.all_gather_object(lists, values, group=group.cpu_group)
            values = [each for some in lists for each in some]
    return values


def neighbours(config: ParallelConfig) -> int:
    """How many ranks run on this machine, this one included."""
    ranks = gather(machine := socket.gethostname(), [get_world_group()]).count(machine)
    # vLLM makes each replica of a dense model an engine of its own. Only this field remembers.
    return ranks * (config.elastic_ep_max_dp_size // config.data_parallel_size)


def join(
    config: ParallelConfig, device: Device, rank: int, local_rank: int, address: str
) -> torch.device:
    device.activate(index := device_index(config, local_rank))
    seconds = config.distributed_timeout_seconds
    timeout = None if seconds is None else timedelta(seconds=seconds)
    init_distributed_environment(
        config.world_size, rank, address, index, device.collectives, timeout
    )
    if config.is_moe_model:
        try:
            get_ep_group()
        except AssertionError:  # an earlier, dense engine in this process made groups without it
            destroy_model_parallel()  # type: ignore[no-untyped-call]
    ensure_model_parallel_initialized(config.tensor_parallel_size, config.pipeline_parallel_size)
    # These must run before torch_npu's exit hook, which destroys the groups behind vLLM's back.
    atexit.register(destroy_distributed_environment)
    atexit.register(destroy_model_parallel)
    device.share(neighbours(config))
    if config.tensor_parallel_size > 1:  # vLLM's split embedding would start torch's compiler
        torch.compiler.set_stance("force_eager")
    return torch.device(device.type, index)
