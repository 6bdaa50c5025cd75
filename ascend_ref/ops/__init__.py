# Exported from notebooks/operators/01_contracts.md; last synced as 25d4a8249763.
"""Every operator the backend calls, under torch_npu's name and signature, on any device."""

from ascend_ref.ops.attention import (
    npu_fused_infer_attention_score,
    npu_fused_infer_attention_score_out,
    npu_scatter_pa_kv_cache,
)
from ascend_ref.ops.experts import (
    normalize,
    npu_grouped_matmul,
    npu_moe_gating_top_k,
    npu_moe_init_routing_v2,
    npu_moe_token_unpermute,
    pack_experts,
)
from ascend_ref.ops.heads import npu_transpose_batchmatmul
from ascend_ref.ops.layers import (
    ND,
    NZ,
    add_linear,
    embedding,
    linear,
    npu_add_rms_norm,
    npu_format_cast,
    npu_mrope,
    npu_rms_norm,
    npu_swiglu,
)
from ascend_ref.ops.operator import OPERATORS, ContractError, Operator, card_rules, count_calls
from ascend_ref.ops.quantization import (
    columns,
    npu_convert_weight_to_int4pack,
    npu_dynamic_quant,
    npu_quant_matmul,
    npu_quantize,
    npu_trans_quant_param,
    npu_weight_quant_batchmatmul,
    pack_quantized,
)
from ascend_ref.ops.sampling import argmax, draw, forbid, npu_top_k_top_p, standing

__all__ = [
    "ND", "NZ", "OPERATORS", "ContractError", "Operator", "add_linear", "argmax",
    "card_rules", "columns", "count_calls", "draw", "embedding", "forbid", "linear", "normalize",
    "npu_add_rms_norm", "npu_convert_weight_to_int4pack", "npu_dynamic_quant", "npu_format_cast",
    "npu_fused_infer_attention_score", "npu_fused_infer_attention_score_out", "npu_grouped_matmul",
    "npu_moe_gating_top_k", "npu_moe_init_routing_v2", "npu_moe_token_unpermute", "npu_mrope",
    "npu_quant_matmul", "npu_quantize", "npu_rms_norm", "npu_scatter_pa_kv_cache", "npu_swiglu",
    "npu_top_k_top_p", "npu_trans_quant_param", "npu_transpose_batchmatmul",
    "npu_weight_quant_batchmatmul", "pack_experts", "pack_quantized", "standing",
]  # fmt: skip
