# Exported from notebooks/scaling/07_weights.md; last synced as f008a2d2c581.
"""Write new weights into a loaded model, at the addresses that its graphs hold."""

import gc
from collections.abc import Callable, Generator, Iterable
from copy import copy
from functools import cached_property, partial, update_wrapper
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.utils.torch_utils import set_default_torch_dtype

from ascend_ref import ops
from ascend_ref.controls.tensors import tensors_of
from ascend_ref.device.current import current_device
from ascend_ref.quantization.loading import Loader, load_model

Named = Iterable[tuple[str, Tensor]]  # tensors, as a checkpoint names and shapes them


def on_cpu(config: VllmConfig) -> VllmConfig:
    """The configuration of a second model like the first, which takes nothing from a card."""
    twin = copy(config)
    twin.device_config, twin.load_config = copy(config.device_config), copy(config.load_config)
    twin.device_config.device, twin.load_config.device = torch.device("cpu"), None
    layers = twin.compilation_config = copy(config.compilation_config)
    layers.static_forward_context, layers.static_all_moe_layers = {}, []  # names are taken
    return twin


STACKS = ("w13_weight", "w2_weight")  # experts' matrices, which the operator wants transposed
MOST_OPEN = 2  # a checkpoint alternates between those two


def turned(name: str, tensor: Tensor) -> Tensor:
    """From a parameter's shape on the device to its shape while loading, or back."""
    return tensor.mT if name.endswith(STACKS) else tensor


def plain(tensor: Tensor) -> Tensor:
    """A weight in the ordinary layout. It is a copy only if the weight was packed."""
    return ops.npu_format_cast(tensor.detach(), ops.ND) if tensor.ndim > 1 else tensor.detach()


def hollow(tensor: Tensor) -> Tensor:
    """The same shape over a single element. A write that went round its loader would raise."""
    return torch.empty((), dtype=tensor.dtype).expand(tensor.shape)


class Skeleton:
    """A model without memory, whose loaders write to the parameters of another."""

    def __init__(self, config: VllmConfig, live: dict[str, Tensor]) -> None:
        self.live, self.open = live, dict[str, Tensor]()
        with set_default_torch_dtype(cast(torch.dtype, config.model_config.dtype)):
            self.model: Any = initialize_model(on_cpu(config))
        for name, parameter in self.model.named_parameters():
            loader = getattr(parameter, "weight_loader", default_weight_loader)
            parameter.weight_loader = update_wrapper(partial(self.write, name, loader), loader)
            parameter.data = hollow(parameter)
        for name, buffer in self.model.named_buffers():  # a checkpoint may hold some of these
            buffer.data = live.get(name, buffer)

    def read(self, name: str) -> Tensor:
        return turned(name, plain(self.live[name]))

    def write(
        self, name: str, loader: Callable[..., Any], /, param: Any, *args: Any, **named: Any
    ) -> Any:
        if name not in self.open:
            self.close(keep=MOST_OPEN - 1)
            param.data, self.open[name] = self.read(name), param
        return loader(param, *args, **named)

    def close(self, keep: int = 0) -> None:
        for name in list(self.open)[: max(len(self.open) - keep, 0)]:
            own = self.open.pop(name)
            current_device().overwrite(self.live[name], turned(name, own.data))
            own.data = hollow(own)

    def load(self, weights: Named) -> set[str] | None:
        try:
            return self.model.load_weights(weights)  # type: ignore[no-any-return]
        finally:
            self.close()


class Given(Loader):
    """Loads the tensors that it is given, and leaves NaN wherever they do not reach."""

    def __init__(self, config: VllmConfig, weights: Named) -> None:
        super().__init__(config.load_config)
        self.weights = weights
        self.loaded: set[str] | None = None

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Generator[tuple[str, Tensor], None, None]:
        for name, tensor in self.weights:
            tensor = tensor.detach().to("cpu", copy=True)  # the sender may reuse its buffer
            if tensor.is_floating_point() and tensor.itemsize > 1 and tensor.isnan().any():
                raise ValueError(f"{name} holds NaN")
            yield name, tensor

    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        if model_config.quantization:  # a layer is rounded whole, so nothing may be missing
            return super().load_weights(model, model_config)
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.data.fill_(torch.nan)
        self.loaded = model.load_weights(self.get_all_weights(model_config, model))


def rebuild(config: VllmConfig, live: dict[str, Tensor], weights: Named) -> set[str] | None:
    """Load a second model on the CPU, and copy it over the first if all went well."""
    loader = Given(config := on_cpu(config), weights)
    try:
        with set_current_vllm_config(config):
            fresh = tensors_of(load_model(config, loader))
    except ValueError as error:
        hint = ", and a quantized model needs all at once" if config.quant_config else ""
        raise ValueError(f"No weight was changed{hint}: {error.__cause__ or error}") from error
    old, new = ({(path, t.shape, t.dtype) for path, t in side.items()} for side in (live, fresh))
    if old != new:
        path = min(path for path, *_ in old ^ new)
        raise ValueError(f"No weight was changed: the new ones are stored differently, at {path}")
    for path, target in live.items():
        value = fresh.pop(path).detach().clone()  # which unpacks it
        if value.is_floating_point() and (absent := value.isnan()).any():
            value = torch.where(absent, target.cpu(), value)
        current_device().overwrite(target, value)
    return loader.loaded


class Weights:
    def __init__(self, config: VllmConfig, model: Any, entry: Callable[[Named], object]) -> None:
        """Call this before the layers have their cache. `model.load_weights` becomes `entry`."""
        self.config, self.tensors = config, tensors_of(model)
        model.load_weights = entry  # the model's own cannot write to packed weights

    @cached_property
    def skeleton(self) -> Skeleton | None:
        """None unless the device holds just what the loaders wrote, give or take its layout."""
        if self.config.quant_config:
            return None
        skeleton = Skeleton(self.config, self.tensors)
        return skeleton if tensors_of(skeleton.model).keys() == self.tensors.keys() else None

    @torch.no_grad()
    def load(self, weights: Named) -> set[str] | None:
        """Returns the names of the parameters that were written, if the model tells."""
        with set_current_vllm_config(self.config):
            if self.skeleton:
                return self.skeleton.load(weights)
            loaded = rebuild(self.config, self.tensors, weights)
        gc.collect()  # the twin's layers refer to each other
        return loaded
