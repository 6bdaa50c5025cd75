# Exported from notebooks/features/10_loading.md; last synced as 0eed72d1c6a1.
"""Find a checkpoint's format, load it, and say which file is at fault when that fails."""

from collections.abc import Generator
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.utils import set_weight_attrs
from vllm.transformers_utils import repo_utils

from ascend_ref.quantization.at_load import AtLoad, AtLoadW4A16, AtLoadW8A8, quantize_head
from ascend_ref.quantization.base import Format, unsupported
from ascend_ref.quantization.formats import Awq, CompressedTensors, Fp8, Gptq
from ascend_ref.quantization.kv_cache import use_int8_cache
from ascend_ref.quantization.modelslim import DESCRIPTION, ModelSlim
from ascend_ref.quantization.stored import CheckpointError

FORMATS = (ModelSlim, CompressedTensors, Awq, Gptq, Fp8, AtLoad, AtLoadW8A8, AtLoadW4A16)


def register() -> None:
    for format in FORMATS:
        for name in format.names:
            register_quantization_config(name)(format)


def made_by_modelslim(model: ModelConfig) -> bool:
    files = repo_utils.list_filtered_repo_files(model.model, ["quant_model_*"], model.revision)
    cached = repo_utils.try_get_local_file(model.model, DESCRIPTION, model.revision)  # if offline
    return isinstance(cached, Path) or any("/" not in file for file in files)


def choose_format(config: VllmConfig) -> None:
    """Detect what vLLM cannot, and refuse whatever would not reach one of our readers."""
    model = config.model_config
    if model.quantization != "ascend" and made_by_modelslim(model):
        if model.quantization:
            raise ValueError(f"{model.model} is quantized already: leave --quantization out")
        model.quantization = "ascend"
        config.quant_config = VllmConfig.get_quantization_config(model, config.load_config)
    if (format := config.quant_config) is None:
        return
    if model.quantization_config is not None:
        raise unsupported("a model with --quantization-config")
    if not isinstance(format, ModelSlim | AtLoad) and not getattr(format, "settings", None):
        raise unsupported(f"{model.model} with --quantization {model.quantization}")
    if type(get_model_loader(config.load_config)) is not DefaultModelLoader:
        raise ValueError(f"load_format {config.load_config.load_format} cannot be quantized")


class Loader(DefaultModelLoader):
    listed: dict[str, Any] | None = None  # the tensors that a description names, if there is one
    arriving: tuple[str, list[int]] | None = None  # the name and shape of the one being delivered

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Generator[tuple[str, Tensor], None, None]:
        for name, tensor in super().get_all_weights(model_config, model):
            if self.listed is not None and name.endswith(".bias") and name not in self.listed:
                raise CheckpointError(name, f"has no entry in {DESCRIPTION}")
            self.arriving = name, list(tensor.shape)
            yield name, tensor
            self.arriving = None

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        self.enable_weights_track = True
        try:
            super().load_weights(model, model_config)
        except (AssertionError, RuntimeError, ValueError, SafetensorError) as problem:
            if not self.arriving:
                raise CheckpointError("", f"cannot be loaded: {problem}") from problem
            name, shape = self.arriving
            reason = f"of shape {shape} does not fit the model. {problem}"
            raise CheckpointError(name, reason) from problem

    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        model = super().create_model(vllm_config, model_config, prefix)
        if isinstance(vllm_config.quant_config, ModelSlim):
            add_biases(model, vllm_config.quant_config)
            self.listed = vllm_config.quant_config.description
        return model


def file_of(tensor: str, model: ModelConfig) -> str:
    """The shard that holds this tensor's layer. A shard that cannot be opened is the real fault."""
    config = repo_utils.try_get_local_file(model.model, "config.json", model.revision)
    files = sorted(config.parent.glob("*.safetensors")) if isinstance(config, Path) else []
    found, layer = files[0] if len(files) == 1 else model.model, tensor.rpartition(".")[0]
    for file in files:
        try:
            with safe_open(file, "pt") as shard:
                names = shard.keys()
        except SafetensorError as problem:
            raise ValueError(
                f"{file} is cut short or damaged ({problem}): fetch it again"
            ) from None
        if layer and any(name.startswith(f"{layer}.") for name in names):
            found = file
    return str(found)


def add_biases(model: nn.Module, format: ModelSlim) -> None:
    def shift(norm: Any, inputs: Any, result: Any) -> Any:
        if isinstance(result, tuple):  # the second is the residual
            return result[0] + norm.bias, result[1]
        return result + norm.bias

    layer: Any
    for name, layer in model.named_modules():
        parent, dot, leaf = name.rpartition(".")
        leaves = format.packed_modules_mapping.get(leaf, [leaf])
        listed = any(f"{parent}{dot}{leaf}.bias" in format.description for leaf in leaves)
        if not listed or getattr(layer, "bias", None) is not None:
            continue
        if isinstance(layer, LinearBase):
            zeros = torch.zeros(sum(cast(list[int], layer.output_partition_sizes)))
            layer.bias = nn.Parameter(zeros, requires_grad=False)
            set_weight_attrs(layer.bias, {"output_dim": 0, "weight_loader": layer.weight_loader})
        elif "norm" in leaf:
            layer.bias = nn.Parameter(torch.zeros_like(layer.weight), requires_grad=False)
            layer.register_forward_hook(shift)
        else:
            raise CheckpointError(f"{name}.bias", "has no place in this model")


def load_model(config: VllmConfig, loader: Loader | None = None) -> nn.Module:
    """vLLM's `get_model`, with all that a quantized model needs besides."""
    format, model_config = config.quant_config, config.model_config
    if not isinstance(format, Format):
        reader = loader or get_model_loader(config.load_config)
        return cast(nn.Module, reader.load_model(config, model_config))
    try:
        model: nn.Module = (loader or Loader(config.load_config)).load_model(config, model_config)
    except CheckpointError as problem:
        file = file_of(problem.args[0], model_config)
        raise ValueError(f"{file}: {str(problem).strip()}") from problem
    # An adapter may carry a copy of the head, which is checked against the float one.
    float_head = config.lora_config or model_config.head_dtype != model_config.dtype
    if isinstance(format, AtLoad) and not float_head:
        quantize_head(model, format)
    if isinstance(format, ModelSlim) and format.cache and config.cache_config.cache_dtype == "auto":
        use_int8_cache(model, format, config)
    return model
