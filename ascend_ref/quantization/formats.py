# Exported from notebooks/features/09_formats.md; last synced as 8022ce328c1e.
"""The formats that name themselves in config.json: AWQ, GPTQ, FP8 and compressed-tensors."""

import re
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.logger import init_logger

from ascend_ref.quantization.base import Format, unsupported
from ascend_ref.quantization.stored import FLOATS, Stored, unpack
from ascend_ref.quantization.weights import Weight, round_to_nearest

logger = init_logger("vllm.ascend_ref")


class Awq(Format):
    names = ("awq", "auto_awq", "awq_marlin")
    tensors: ClassVar[dict[str, int | None]] = {"weight": 0, "qweight": 1, "qzeros": 1, "scales": 1}

    def configure(self, settings: dict[str, Any]) -> None:
        bits, version = settings.get("bits", settings.get("w_bit")), settings.get("version", "gemm")
        if bits != 4 or version.lower() != "gemm":
            raise unsupported(f"AWQ with {bits} bits in the {version} layout")
        self.group = settings.get("group_size", settings.get("q_group_size"))

    def read(self, stored: Stored) -> Weight | None:
        def by_output(suffix: str, length: int) -> Tensor:
            fields = unpack(stored.words(suffix, 4, (length, stored.outputs), 1), 4, 1)
            return fields.view(length, -1, 2, 4).transpose(2, 3).flatten(1).T

        if "weight" in stored.tensors:
            return None
        group = stored.group(self.group)
        values = by_output("qweight", stored.inputs)
        zeros = by_output("qzeros", stored.groups(group))
        scales = stored.finite("scales", (stored.groups(group), stored.outputs)).T
        return Weight(values, scales, zeros.float(), 4, group)


class Gptq(Format):
    names = ("gptq", "auto_gptq", "gptq_marlin")
    tensors: ClassVar[dict[str, int | None]] = Awq.tensors | {"g_idx": None}

    def configure(self, settings: dict[str, Any]) -> None:
        self.layout = settings.get("checkpoint_format", settings.get("format", "gptq"))
        self.exceptions: dict[str, dict[str, Any]] = settings.get("dynamic") or {}
        for rule in (settings, *self.exceptions.values()):
            bits = rule.get("bits", settings.get("bits"))
            if bits not in (4, 8) or self.layout not in ("gptq", "gptq_v2"):
                raise unsupported(f"GPTQ with {bits} bits in the {self.layout} layout")

    def quantizes_head(self, name: str) -> bool:
        return bool(self.settings.get("lm_head"))

    def read(self, stored: Stored) -> Weight | None:
        if "weight" in stored.tensors:
            return None
        rule = self.settings
        for pattern, exception in self.exceptions.items():
            if re.match(pattern.removeprefix("+:"), stored.name):
                rule = rule | exception
                break
        bits, group = rule["bits"], stored.group(rule.get("group_size"))
        shape = (stored.groups(group), stored.outputs)
        words = stored.words("qweight", bits, (stored.inputs, stored.outputs), 0)
        values = unpack(words, bits, 0)[: stored.inputs].T
        ones = (0x11111111 if bits == 4 else 0x01010101) if self.layout == "gptq" else 0
        zeros = unpack(stored.words("qzeros", bits, shape, 1) + ones, bits, 1)[:, : stored.outputs]
        weight = Weight(values, stored.finite("scales", shape).T, zeros.T.float(), bits, group)
        return in_order(weight, stored, "g_idx", rule.get("desc_act", False))


def in_order(weight: Weight, stored: Stored, suffix: str, required: bool) -> Weight:
    """Bring the members of each group together."""
    if not weight.group or not (required or suffix in stored.tensors):
        return weight
    groups, order = stored.take(suffix, (torch.int32,), (stored.inputs,)).sort(stable=True)
    if not torch.equal(groups.long(), torch.arange(stored.inputs) // weight.group):
        raise stored.error(suffix, f"does not put {weight.group} inputs in each group")
    if torch.equal(order, torch.arange(stored.inputs)):
        return weight
    return replace(weight, values=weight.values[:, order], order=order)


def read_fp8(stored: Stored, suffix: str, rows: int, columns: int) -> Weight:
    logger.info_once("A2 and A3 cards have no FP8: converting the weights to int8 (W8A16)")
    values = stored.matrix(torch.float8_e4m3fn, torch.float8_e5m2).float()
    scales = stored.grid(suffix, columns, rows).repeat_interleave(columns or stored.inputs, 1)
    return round_to_nearest(values * scales[:, : stored.inputs], stored.dtype, group=128)


class Fp8(Format):
    names = ("fp8",)
    tensors: ClassVar[dict[str, int | None]] = {
        "weight": 0,
        **dict.fromkeys(("weight_scale", "weight_scale_inv", "input_scale")),
    }

    def configure(self, settings: dict[str, Any]) -> None:
        self.block = settings.get("weight_block_size")

    def read(self, stored: Stored) -> Weight | None:
        if "weight" in stored.tensors and stored.tensors["weight"].itemsize > 1:
            return None
        if self.block:  # despite its name, this scale multiplies too
            return read_fp8(stored, "weight_scale_inv", *self.block)
        return read_fp8(stored, "weight_scale", 1, 0)


INTEGER_LAYOUTS = ("int-quantized", "naive-quantized", "pack-quantized")
LAYOUTS = {
    "int4": INTEGER_LAYOUTS,
    "int8": INTEGER_LAYOUTS,
    "float8": ("float-quantized", "naive-quantized"),
}


class CompressedTensors(Format):
    names = ("compressed-tensors",)
    tensors: ClassVar[dict[str, int | None]] = {
        **dict.fromkeys(("weight", "weight_packed", "weight_scale", "weight_zero_point"), 0),
        **dict.fromkeys(("weight_shape", "weight_g_idx", "input_scale", "input_zero_point")),
    }

    def configure(self, settings: dict[str, Any]) -> None:
        if settings.get("transform_config"):
            raise unsupported("compressed-tensors with rotations (transform_config)")
        if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise unsupported(f"compressed-tensors in the {sparse} layout")
        if settings.get("kv_cache_scheme"):
            logger.info_once("This checkpoint's KV cache scales are not used: the cache stays half")
        self.ignore = settings.get("ignore") or []
        self.rules: dict[str, dict[str, Any]] = {}
        for rule in (settings.get("config_groups") or {}).values():
            if weights := rule.get("weights"):
                kind = f"{weights.get('type', 'int')}{weights['num_bits']}"
                layout = rule.get("format") or settings.get("format")
                if layout not in LAYOUTS.get(kind, ()):
                    raise unsupported(f"compressed-tensors with {kind} weights, {layout}")
                self.rules |= dict.fromkeys(rule["targets"], rule | {"format": layout})

    def rule(self, name: str) -> dict[str, Any] | None:
        def matches(target: str) -> bool:
            return bool(re.match(target[3:], name)) if target.startswith("re:") else target == name

        if any(map(matches, self.ignore)):
            return None
        return self.rules.get(next(filter(matches, self.rules), "Linear"))

    def quantizes_head(self, name: str) -> bool:
        return self.rule(name) is not None

    def read(self, stored: Stored) -> Weight | None:
        floats = [tensor.dtype in FLOATS for tensor in stored.tensors.values()] == [True]
        if (rule := self.rule(stored.name)) is None or (floats and "weight" in stored.tensors):
            return None
        weights, inputs = rule["weights"], rule.get("input_activations") or {}
        if weights.get("type") == "float":
            block = weights.get("block_structure") or (1, weights.get("group_size") or 0)
            return read_fp8(stored, "weight_scale", *block)
        weight = read_integers(stored, weights, packed=rule["format"] == "pack-quantized")
        if (inputs.get("type", "int"), inputs.get("num_bits")) != ("int", 8):
            return weight
        if inputs.get("dynamic"):
            return replace(weight, inputs="dynamic")
        step = stored.scalar("input_scale")
        zero = 0.0 if inputs.get("symmetric", True) else stored.scalar("input_zero_point")
        return replace(weight, inputs="static", input_scale=step, input_zero=zero)


def read_integers(stored: Stored, weights: dict[str, Any], packed: bool) -> Weight:
    bits, group = weights["num_bits"], stored.group(weights.get("group_size"))
    scales = stored.grid("weight_scale", group)
    if packed:
        words = stored.words("weight_packed", bits, (stored.outputs, stored.inputs), 1)
        values = unpack(words, bits, 1)[:, : stored.inputs]
    else:
        values = stored.matrix(torch.int8)
    if weights.get("symmetric", True):
        zeros = torch.zeros_like(scales)
    elif packed and weights["strategy"] != "tensor":
        words = stored.words("weight_zero_point", bits, (stored.outputs, scales.shape[1]), 0)
        zeros = unpack(words, bits, 0)[: stored.outputs].float()
    else:
        zeros = stored.grid("weight_zero_point", group)
    shuffled = weights.get("actorder") in (True, "group")
    return in_order(Weight(values, scales, zeros, bits, group), stored, "weight_g_idx", shuffled)
