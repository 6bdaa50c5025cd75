# Exported from notebooks/scaling/10_fitting.md; last synced as 278c4c0ab934.
"""Refuse a model that does not fit, before its weights are read."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ascend_ref.device.base import Device

REMEDY = "Raise --tensor-parallel-size or --pipeline-parallel-size, or use --quantization w8a16"


@contextmanager
def fitting(device: Device) -> Iterator[None]:
    """Weigh the parameters that are made in this context, and raise once they are too many."""
    room, alive = device.spare_bytes(1.0), WeakValueDictionary[int, nn.Parameter]()
    refusal = (
        f"The model's weights need more than the {room / 2**30:.1f} GiB that are free. {REMEDY}"
    )
    made = 0

    def weigh(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal made
        alive[id(parameter)], made = parameter, made + parameter.nbytes
        if made > room:  # some may have been tied or replaced since: count again
            made = sum(
                each.nbytes for each in alive.values() if each is not getattr(module, name, None)
            )
        if made > room:
            raise ValueError(refusal)

    try:
        with register_module_parameter_registration_hook(weigh):
            yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise ValueError(refusal) from error
        raise
