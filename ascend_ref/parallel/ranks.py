# Exported from notebooks/scaling/01_tensor_parallelism.md; last synced as 23aabaa3d777.
"""Give a worker its device, and introduce it to the other ranks."""

import atexit
import socket
from datetime import timedelta

import torch
from vllm.config import ParallelConfig
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    get_world_group,
    init_distributed_environment,
)
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids

from ascend_ref.device.base import Device
from ascend_ref.device.choice import DeviceError


def device_index(config: ParallelConfig, local_rank: int) -> int:
    """The number by which this process's runtime knows the rank's card."""
    if config.assigned_physical_gpu_ids is not None:  # by Ray, or by --device-ids
        set_assigned_physical_gpu_ids(config.assigned_physical_gpu_ids)
    place = config.get_local_gpu_index(local_rank)
    try:
        return current_platform.logical_device_id_to_visible_device_id(place)
    except IndexError:
        raise DeviceError(
            f"This machine has at least {place + 1} ranks, but ASCEND_RT_VISIBLE_DEVICES or "
            "--device-ids names fewer devices. Each rank needs its own"
        ) from None


def neighbours(config: ParallelConfig) -> int:
    """How many ranks run on this machine, this one included."""
    world, machine = get_world_group(), socket.gethostname()
    machines = [machine] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(machines, machine, group=world.cpu_group)
    return machines.count(machine)


def join(config: ParallelConfig, device: Device, rank: int, local_rank: int, address: str) -> None:
    device.activate(index := device_index(config, local_rank))
    seconds = config.distributed_timeout_seconds
    timeout = None if seconds is None else timedelta(seconds=seconds)
    init_distributed_environment(
        config.world_size, rank, address, index, device.collectives, timeout
    )
    ensure_model_parallel_initialized(config.tensor_parallel_size, config.pipeline_parallel_size)
    # These must run before torch_npu's exit hook, which destroys the groups behind vLLM's back.
    atexit.register(destroy_distributed_environment)
    atexit.register(destroy_model_parallel)
    device.share(neighbours(config))
    if config.tensor_parallel_size > 1:  # vLLM's split embedding would start torch's compiler
        torch.compiler.set_stance("force_eager")
