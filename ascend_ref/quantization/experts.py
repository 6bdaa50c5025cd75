# Exported from notebooks/features/14_stacked_experts.md; last synced as a46fcf0a8b22.
"""A layer of quantized experts: read each as a linear layer, and stack them for one product."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from vllm.logger import init_logger
from vllm.model_executor.utils import set_weight_attrs

from ascend_ref import ops
from ascend_ref.layers.experts import ExpertsMethod, check, multiply
from ascend_ref.quantization.schemes import place
from ascend_ref.quantization.shards import input_share
from ascend_ref.quantization.stored import CheckpointError, Reader, Stored
from ascend_ref.quantization.weights import Weight, round_to_nearest

logger = init_logger("vllm.ascend_ref")


class Grouped:
    """Multiplies by `count` experts, whose rows are those of `parts`, in order."""

    def __init__(self, parts: list[Weight], count: int, dtype: Any, device: torch.device) -> None:
        def stacked(name: str) -> Tensor:
            rows = torch.cat([getattr(part, name) for part in parts])
            return rows.view(count, -1, rows.shape[1]).mT

        first, (values, scales, zeros) = parts[0], map(stacked, ("values", "scales", "zeros"))
        scales, zeros = (scales, zeros) if first.group else (scales[:, 0], zeros[:, 0])
        self.int8_inputs = first.inputs != "half" and first.bits == 8 and not zeros.any()
        self.options: dict[str, Any] = {}
        if self.int8_inputs:
            wide = dtype if dtype == torch.bfloat16 else torch.float32
            self.options = {"scale": [place(scales, wide, device)], "output_dtype": dtype}
        elif first.bits < 16:
            self.options["antiquant_scale"] = [place(scales, dtype, device)]
            self.options["antiquant_offset"] = [place(-zeros, dtype, device)]
        if first.bits == 4:
            words = (place(matrix, torch.int32, device) for matrix in values)
            values = torch.stack([ops.npu_convert_weight_to_int4pack(matrix) for matrix in words])
        else:
            values = place(values, dtype if first.bits == 16 else torch.int8, device)
        self.values = ops.pack_experts(values, self.int8_inputs)

    def __call__(self, rows: Tensor, totals: Tensor) -> Tensor:
        if not self.int8_inputs:
            return multiply(rows, self.values, totals, **self.options)
        rounded, steps = ops.npu_dynamic_quant(rows)
        return multiply(rounded, self.values, totals, per_token_scale=[steps], **self.options)


class QuantizedExperts(ExpertsMethod):
    def __init__(self, format: Reader, moe: Any) -> None:
        super().__init__(moe)
        self.format, self.inboxes = format, list(product(("w13", "w2"), [*format.tensors, "bias"]))
        self.arrived: dict[tuple[int, str], dict[str, Tensor]] = defaultdict(dict)

    def create_weights(self, layer: Any, *sizes: Any, **extras: Any) -> None:
        check(layer)
        places = range(self.moe.num_experts) if layer.expert_map is None else layer.expert_map.cpu()
        self.own = [expert for expert, place in enumerate(places) if place >= 0]
        for stack, suffix in self.inboxes:
            inbox = nn.Parameter(torch.empty(0), requires_grad=False)
            set_weight_attrs(inbox, {"weight_loader": partial(self.collect, suffix)})
            layer.register_parameter(f"{stack}_{suffix}", inbox)

    def collect(
        self, suffix: str, param: Tensor, loaded_weight: Tensor, weight_name: str, shard_id: str,
        expert_id: int, return_success: bool = False,
    ) -> bool:  # fmt: skip
        if expert_id in self.own:
            self.arrived[expert_id, shard_id][suffix] = loaded_weight
        return expert_id in self.own

    def read(self, layer: Any, expert: int, shard: str) -> tuple[str, Weight]:
        role = {"w1": "gate", "w3": "up", "w2": "down"}[shard]
        name = f"{layer.layer_name}.{expert}.{getattr(layer, f'ckpt_{role}_proj_name')}"
        hidden, width = self.moe.hidden_dim, self.moe.intermediate_size
        shape = (hidden, width) if role == "down" else (width, hidden)
        stored = Stored(name, *shape, layer.params_dtype, self.arrived.pop((expert, shard), {}))
        if stored.tensors.pop("bias", torch.zeros(1)).any():
            raise stored.error("bias", "is not zero, and ascend_ref runs no expert with a bias")
        weight = self.format.read(stored) or stored.floats()
        if weight.order is not None:
            raise stored.error("g_idx", "has an activation order, which experts cannot have")
        if weight.bits == 8 and weight.group:
            logger.info_once("8-bit experts cannot have groups: rounding to one scale an output")
            weight = round_to_nearest(weight.restored(), stored.dtype)

        size = self.moe.intermediate_size_per_partition
        own = self.moe.tp_rank * size, (self.moe.tp_rank + 1) * size
        if role != "down":
            weight, own = weight.rows(slice(*own)), (0, hidden)
        if (weight := input_share(weight, *own)).order is not None:
            raise stored.error("weight", "has groups, so each rank needs a multiple of 32 inputs")
        return name, weight if weight.inputs == "half" else replace(weight, inputs="dynamic")

    def stack(self, layer: Any, *shards: str) -> Grouped:
        parts = dict(self.read(layer, expert, shard) for expert in self.own for shard in shards)
        kinds = {
            weight.name + f" in groups of {weight.group}" * bool(weight.group): name
            for name, weight in parts.items()
        }
        if len(kinds) > 1:
            (other, rival), (one, name), *_ = kinds.items()
            problem = f"is {one}, but shares a product with {rival}, which is {other}"
            raise CheckpointError(f"{name}.weight", f"{problem}: quantize them alike")
        device = layer.w2_weight.device
        return Grouped(list(parts.values()), len(self.own), layer.params_dtype, device)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.up, self.down = up, down = self.stack(layer, "w1", "w3"), self.stack(layer, "w2")
        for stack, suffix in self.inboxes:
            delattr(layer, f"{stack}_{suffix}")
        layer.integers = nn.ParameterList(  # so that whoever weighs the model counts them
            nn.Parameter(grouped.values, requires_grad=False) for grouped in (up, down)
        )
