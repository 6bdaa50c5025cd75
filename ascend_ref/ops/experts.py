# Exported from notebooks/operators/14_experts.md; last synced as 7f52b169dde0.
"""Contracts of the operators that route tokens to experts, multiply, and bring them back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_ref.host import experts, routing
from ascend_ref.ops import expert_formulas as formulas
from ascend_ref.ops.operator import (
    FLOATS,
    HALVES,
    operator,
    readable,
    require,
    unimplemented,
    within,
)
from ascend_ref.ops.quantization import as_dtype, check_product

Tensors = Sequence[Tensor] | None


@operator(formulas.npu_moe_gating_top_k, routing.npu_moe_gating_top_k)
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    input_ids: Tensor | None = None,
    tid2eid: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> None:
    """Returns weights and int32 experts `[T, k]`, and with `out_flag` all the float32 scores."""
    unimplemented(input_ids=input_ids, tid2eid=tid2eid)
    require(x.ndim == 2 and x.dtype in FLOATS, "x is a half or float32 matrix")
    require(renorm == 0, "`renorm` is 0")
    require({norm_type, group_select_mode} <= {0, 1}, "the norm type and group mode are 0 or 1")
    require(1 <= k_group <= group_count, "`k_group` is between 1 and `group_count`")
    size, rest = divmod(x.shape[1], group_count)
    require(size > 2 and not rest, "groups are equal, and hold more than two experts")
    require(-(-size // 32) * 32 * group_count <= 2048, "groups padded to 32 hold at most 2048")
    require(1 <= k <= size * k_group, "the chosen groups hold k experts")
    if bias is not None:
        require(bias.shape == x.shape[1:] and bias.dtype == x.dtype, "the bias is [E], like x")


@operator(formulas.normalize, routing.normalize, card=formulas.normalize)
def normalize(weights: Tensor) -> None:
    """Returns each row divided by its sum."""
    require(weights.ndim == 2 and weights.dtype in FLOATS, "weights are a half or float32 matrix")


@operator(formulas.npu_moe_init_routing_v2, routing.npu_moe_init_routing_v2)
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] = (),
    row_idx_type: int = 0,
    x_dtype: int | None = None,
) -> None:
    """Returns rows sorted by expert, the row of each choice, running totals, and no scales."""
    unimplemented(scale=scale, offset=offset, active_num=active_num > 0, x_dtype=x_dtype)
    unimplemented(drop_pad_mode=drop_pad_mode, quant_mode=quant_mode != -1)
    unimplemented(expert_tokens_num_type=expert_tokens_num_type, row_idx_type=row_idx_type)
    require(expert_tokens_num_flag, "without `expert_tokens_num_flag` there are no totals")
    require(0 < expert_num <= 10240, "`expert_num` is between 1 and 10240")
    require(list(active_expert_range) == [0, expert_num], "the host implements all experts active")
    require(x.ndim == 2 and x.dtype in FLOATS and x.numel(), "x is a half or float32 matrix")
    require(expert_idx.dtype == torch.int32, "experts are int32")
    require(expert_idx.ndim == 2 and len(expert_idx) == len(x), "experts are [T, k]")
    require(expert_idx.numel() and within(expert_idx, 0, expert_num), "every expert exists")


@operator(formulas.npu_moe_token_unpermute, routing.npu_moe_token_unpermute)
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> None:
    """Returns, for each token, the sum of its k rows weighted by `probs`."""
    unimplemented(padded_mode=padded_mode, restore_shape=restore_shape)
    rows, index = permuted_tokens, sorted_indices
    require(rows.ndim == 2 and rows.dtype in FLOATS and rows.numel(), "rows are a float matrix")
    require(index.dtype == torch.int32 and index.shape == rows.shape[:1], "the index is int32 [Tk]")
    require(within(index, 0, len(rows)), "the index is inside the rows")
    fits = probs is not None and probs.ndim == 2 and probs.numel() == len(rows)
    require(fits and probs is not None and probs.dtype == rows.dtype, "probs are [T, k], like rows")


def check_scales(x: Tensor, weight: Tensor, scale: Tensors, offset: Tensors) -> None:
    """For weight-only quantization."""
    (count, depth, columns), int4 = weight.shape, weight.dtype == torch.int32
    require(x.dtype in HALVES and scale, "integer weights need half x and `antiquant_scale`")
    for tensor in (*(scale or ()), *(offset or ())):
        require(tensor.dtype == x.dtype, "scale and offset have the dtype of x")
        require(scale and tensor.shape == scale[0].shape, "scale and offset have one shape")
        require(tensor.ndim in (2, 2 + int4), "only int4 weights may have groups")
        require(tensor.shape[:: tensor.ndim - 1] == (count, columns * 8**int4), "scales are [E, N]")
        if tensor.ndim == 3:
            require(depth % (32 * tensor.shape[1]) == 0, "groups divide K, in multiples of 32")


def check_int8(x: Tensor, weight: Tensor, scale: Tensors, steps: Tensors, output: object) -> None:
    require(weight.dtype == torch.int8, "int8 x needs an int8 weight")
    require(output in HALVES, "the host implements half output")
    wanted = torch.bfloat16 if output == torch.bfloat16 else torch.float32
    require(scale and scale[0].shape == weight.shape[::2], "the scale is [E, N]")
    require(scale and scale[0].dtype == wanted, f"for this output the scale is {wanted}")
    for tensor in steps or ():
        fits = tensor.shape == x.shape[:1] and tensor.dtype == torch.float32
        require(fits, "`per_token_scale` is float32 [M]")


@operator(formulas.npu_grouped_matmul, experts.npu_grouped_matmul)
def npu_grouped_matmul(
    x: Sequence[Tensor], weight: Sequence[Tensor], *, bias: Tensors = None, scale: Tensors = None,
    offset: Tensors = None, antiquant_scale: Tensors = None, antiquant_offset: Tensors = None,
    per_token_scale: Tensors = None, group_list: Tensor | None = None,
    activation_input: Tensors = None, activation_quant_scale: Tensors = None,
    activation_quant_offset: Tensors = None, split_item: int | None = 0,
    group_type: int | None = None, group_list_type: int | None = 0, act_type: int | None = 0,
    tuning_config: Sequence[int] | None = None, output_dtype: torch.dtype | int | None = None,
    x_dtype: int | None = None, weight_dtype: int | None = None, scale_dtype: int | None = None,
    per_token_scale_dtype: int | None = None,
) -> None:  # fmt: skip
    """Returns a list of one matrix: each group of rows times its own expert's weight."""
    unimplemented(bias=bias, offset=offset, group_list_type=group_list_type, act_type=act_type)
    unimplemented(x_dtype=x_dtype, weight_dtype=weight_dtype, scale_dtype=scale_dtype)
    unimplemented(per_token_scale_dtype=per_token_scale_dtype, tuning_config=tuning_config)
    reserved = activation_input or activation_quant_scale or activation_quant_offset
    require(not reserved, "the activation's arguments are reserved")
    require(len(x) == len(weight) == 1, "the host implements one x and one stack of weights")
    require(split_item in (2, 3) and group_type == 0, "pass split_item=2 and group_type=0")
    rows, stack = x[0], weight[0]
    require(stack.ndim == 3 and 0 < len(stack) <= 1024, "the weight is [E, K, N], E at most 1024")
    check_product(rows, stack.shape[1], stack.shape[2] * 8 ** (stack.dtype == torch.int32))
    require(rows.stride(1) == 1, "x is not transposed")
    totals = torch.empty(0) if group_list is None else group_list
    require(totals.dtype == torch.int64 and totals.shape == stack.shape[:1], "totals are int64 [E]")
    require(within(totals, 0, len(rows) + 1), "totals are inside x")
    require(not readable(totals) or within(totals.diff(), 0, len(rows) + 1), "totals never fall")
    if rows.dtype == torch.int8:
        require(not (antiquant_scale or antiquant_offset), "int8 x takes `scale`")
        return check_int8(rows, stack, scale, per_token_scale, as_dtype(output_dtype))
    require(not (scale or per_token_scale), "only int8 x takes `scale`")
    require(output_dtype is None or as_dtype(output_dtype) == rows.dtype, "the output is like x")
    if stack.dtype in (torch.int8, torch.int32):
        return check_scales(rows, stack, antiquant_scale, antiquant_offset)
    require(rows.dtype == stack.dtype and rows.dtype in FLOATS, "x and weight share a float dtype")
    require(not (antiquant_scale or antiquant_offset), "a float weight has no scales")


@operator(formulas.pack_experts, experts.pack_experts, card=formulas.pack_experts)
def pack_experts(weight: Tensor, int8_inputs: bool = False) -> None:
    """Returns a stack of weights `[E, K, N]` as `npu_grouped_matmul` reads it best."""
    require(weight.ndim == 3 and weight.numel(), "the weight is [E, K, N], and not empty")
    kinds = (torch.int8,) if int8_inputs else (*FLOATS, torch.int8, torch.int32)
    require(weight.dtype in kinds, f"the weight is one of {kinds}")
