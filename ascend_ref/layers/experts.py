# Exported from notebooks/models/02_experts.md; last synced as d79297451962.
"""The method under vLLM's mixture-of-experts layers. Importing this registers it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

from ascend_ref import ops


def gating(layer: Any) -> dict[str, Any]:
    """The layer's way of choosing, in the operator's words."""
    groups = (layer.num_expert_group, layer.topk_group) if layer.use_grouped_topk else (1, 1)
    if groups[0] == groups[1]:  # all are open, so their size need not suit the operator
        groups = 1, 1
    return {
        "group_count": groups[0],
        "k_group": groups[1],
        "group_select_mode": int(layer.e_score_correction_bias is not None),
        "norm_type": int(layer.scoring_func == "sigmoid"),
        "out_flag": layer.scoring_func == "sigmoid" and not layer.renormalize,
    }


def choose(layer: Any, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's weights and experts, both [tokens, k]."""
    if layer.custom_routing_function:
        weights, ids = layer.custom_routing_function(
            hidden_states=x, gating_output=logits, topk=layer.top_k, renormalize=layer.renormalize
        )
        return weights, ids.int()
    if (bias := layer.e_score_correction_bias) is not None:
        logits, bias = logits.float(), bias.data.float()
    options = gating(layer)
    weights, ids, scores = ops.npu_moe_gating_top_k(logits, layer.top_k, bias=bias, **options)
    if options["out_flag"]:
        weights = scores.gather(1, ids.long())
    elif layer.renormalize and not options["norm_type"]:
        weights = ops.normalize(weights)
    scaled = layer.routed_scaling_factor != 1 and (layer.use_grouped_topk or bias is not None)
    return weights * layer.routed_scaling_factor if scaled else weights, ids


Grouped = Callable[[Tensor, Tensor], Tensor]  # from sorted rows and running totals to rows


def multiply(rows: Tensor, weight: Tensor, totals: Tensor, **scales: Any) -> Tensor:
    return ops.npu_grouped_matmul(
        [rows], [weight], group_list=totals, split_item=2, group_type=0, **scales
    )[0]


def mix(layer: Any, x: Tensor, logits: Tensor, up: Grouped, down: Grouped) -> Tensor:
    weights, ids = choose(layer, x, logits)
    own = count = layer.local_num_experts
    if layer.expert_map is not None:  # other ranks' experts are -1, and become one last group
        count += 1
        ids = (layer.expert_map.index_select(0, ids.flatten()) % count).view(ids.shape)
    rows, index, totals, _ = ops.npu_moe_init_routing_v2(
        x, ids, expert_num=count, active_expert_range=[0, count], expert_tokens_num_flag=True
    )
    totals = totals[:own]
    rows = down(ops.npu_swiglu(up(rows, totals)), totals)
    if count > own:  # that group's rows were never written, and may hold NaN
        foreign = torch.arange(len(rows), device=rows.device) >= totals[-1:]
        rows.masked_fill_(foreign.unsqueeze(1), 0)
    return ops.npu_moe_token_unpermute(rows, index, weights.to(rows.dtype))


def check(layer: Any) -> None:
    moe, ours = layer.moe_config, not layer.custom_routing_function
    model = get_current_vllm_config().model_config.hf_text_config
    refused = {
        f"the {moe.activation.value} activation": moe.activation.value != "silu",
        f"{layer.scoring_func} scores": ours and layer.scoring_func not in ("softmax", "sigmoid"),
        "a clamped SwiGLU": layer.swiglu_limit is not None,
        "biases": moe.has_bias,
        "the router's weight on their input": layer.apply_router_weight_on_input,
        "routing by a hash of the token": getattr(moe, "has_hash_routing", False),
        "a router of their own": getattr(moe, "require_decomposed_backend", False),
        "substitutes": getattr(moe, "require_partial_expert_execution", False),
        "zero experts among them": getattr(model, "zero_expert_num", 0),
    }
    try:
        if ours:
            logits = torch.empty(1, moe.num_experts, device="meta")
            ops.npu_moe_gating_top_k.contract(logits, layer.top_k, **gating(layer))
    except ops.ContractError as rule:
        refused[f"this routing (on a card, {rule})"] = True
    if features := [feature for feature, used in refused.items() if used]:
        raise ValueError(f"ascend_ref cannot run experts with {', '.join(features)}")


@UnquantizedFusedMoEMethod.register_oot
class ExpertsMethod(UnquantizedFusedMoEMethod):
    up: Grouped
    down: Grouped

    @property
    def is_monolithic(self) -> bool:
        """Tells vLLM to hand us the router's logits, and leave the choice to us."""
        return True

    def create_weights(self, layer: Any, *sizes: Any, **extras: Any) -> None:
        check(layer)
        super().create_weights(layer, *sizes, **extras)

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in ("w13_weight", "w2_weight"):
            packed = ops.pack_experts(layer.get_parameter(name).data.mT)
            setattr(layer, name, nn.Parameter(packed, requires_grad=False))
        self.up = lambda rows, totals: multiply(rows, layer.w13_weight, totals)
        self.down = lambda rows, totals: multiply(rows, layer.w2_weight, totals)

    def apply_monolithic(
        self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Tensor:
        return mix(layer, x, router_logits, self.up, self.down)
