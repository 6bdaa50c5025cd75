# Exported from notebooks/features/08_checkpoints.md; last synced as 6c192c692f1a.
"""Checkpoints of msModelSlim, Huawei's own quantizer."""

import json
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from ascend_ref.quantization.base import Format, unsupported
from ascend_ref.quantization.stored import Stored
from ascend_ref.quantization.weights import Weight

DESCRIPTION = "quant_model_description.json"
SCHEMES = ("FLOAT", "W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W8A16", "W4A8_DYNAMIC", "C8")


class ModelSlim(Format):
    names = ("ascend",)
    tensors: ClassVar[dict[str, int | None]] = {
        **dict.fromkeys(("weight", "weight_scale", "weight_offset", "deq_scale", "quant_bias"), 0),
        **dict.fromkeys(("input_scale", "input_offset", "scale_bias")),
        **dict.fromkeys(("kv_cache_scale", "kv_cache_offset")),
    }

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self.file = f"{model_name}/{DESCRIPTION}"
        self.cache: dict[str, Tensor] = {}  # C8's scales and zero points, by projection
        folder = maybe_download_from_modelscope(model_name, revision, allow_patterns=["*.json"])
        if (content := get_hf_file_bytes(DESCRIPTION, folder or model_name, revision)) is None:
            raise ValueError(f"{self.file} is missing: msModelSlim writes it beside the weights")
        try:
            self.description: dict[str, Any] = json.loads(content)
        except ValueError as problem:
            raise ValueError(f"{self.file} is not valid JSON: {problem}") from None
        if not isinstance(self.description, dict):
            raise ValueError(f"{self.file} is not a JSON object")
        if not isinstance(size := self.description.get("group_size"), int | None):
            raise ValueError(f"{self.file} has group_size {size!r}, which is not an integer")
        for name, scheme in self.description.items():
            if "." in name and scheme not in SCHEMES:
                raise unsupported(f"{name}, which {self.file} says is {scheme}")

    def quantizes_head(self, name: str) -> bool:
        return bool(self.description.get(f"{name}.weight", "FLOAT") != "FLOAT")

    def read(self, stored: Stored) -> Weight | None:
        if (scheme := self.description.get(f"{stored.name}.weight")) is None:
            raise ValueError(f"{self.file} has no entry for {stored.name}.weight")
        if f"{stored.name}.kv_cache_scale" in self.description:
            pair = [stored.grid("kv_cache_scale"), stored.grid("kv_cache_offset")]
            self.cache[stored.name] = torch.cat(pair, dim=1).T
        if scheme == "FLOAT":
            return None
        if scheme == "W8A8":
            return read_static(stored)
        grouped = stored.tensors.get("weight_scale", torch.empty(0)).numel() > stored.outputs
        group = stored.group(self.description.get("group_size") if grouped else 0)
        scales, zeros = stored.grid("weight_scale", group), stored.grid("weight_offset", group)
        if scheme == "W4A8_DYNAMIC":
            pairs = stored.take("weight", (torch.int8,), (stored.outputs // 2, stored.inputs))
            values = torch.stack([pairs << 4 >> 4, pairs >> 4], dim=1).flatten(0, 1)
            return Weight(values, scales, zeros, 4, group, inputs="dynamic")
        weight = Weight(stored.matrix(torch.int8), scales, zeros, 8, group)
        return weight if scheme == "W8A16" else replace(weight, inputs="dynamic")


def read_static(stored: Stored) -> Weight:
    values, vector = stored.matrix(torch.int8), (stored.outputs,)
    step, zero = stored.scalar("input_scale"), stored.scalar("input_offset")
    saved = stored.take("deq_scale", (torch.float32, torch.int64), vector)
    if saved.dtype == torch.int64:
        stored.tensors["deq_scale"] = saved.to(torch.int32).view(torch.float32)
    both = stored.grid("deq_scale")
    whole = stored.take("quant_bias", (torch.int32,), vector).double()
    bias = (whole + zero * values.sum(1).double()) * both[:, 0]
    weight = Weight(values, both / step, torch.zeros_like(both), bias=bias)
    return replace(weight, inputs="static", input_scale=step, input_zero=zero)
