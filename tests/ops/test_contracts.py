"""A legal call of each operator, spoiled in one way at a time; and packed weights as tensors."""

import pytest
import torch

from ascend_ref import ops
from tests.ops.support import MASK


def half(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


LEGAL = {
    "npu_rms_norm": {"input": half(2, 8), "gamma": half(8)},
    "npu_add_rms_norm": {"x1": half(2, 8), "x2": half(2, 8), "gamma": half(8)},
    "npu_swiglu": {"input": half(2, 8)},
    "npu_mrope": {
        "positions": ints(0, 3), "query": half(2, 128), "key": half(2, 64),
        "cos_sin_cache": half(4, 64), "head_size": 64,
    },
    "linear": {"x": half(2, 8), "weight": half(3, 8)},
    "embedding": {"ids": ints(0, 2), "table": half(3, 8)},
    "npu_scatter_pa_kv_cache": {
        "key": half(2, 1, 64), "value": half(2, 1, 64), "key_cache": half(1, 16, 1, 64),
        "value_cache": half(1, 16, 1, 64), "slot_mapping": ints(0, 15), "cache_mode": "Norm",
    },
    "npu_fused_infer_attention_score": {
        "query": half(3, 6, 64), "key": half(2, 16, 128), "value": half(2, 16, 128),
        "atten_mask": MASK, "actual_seq_lengths": [2, 3], "actual_seq_lengths_kv": [32, 16],
        "block_table": ints([0, 1], [0, -1]), "num_heads": 6, "num_key_value_heads": 2,
        "input_layout": "TND", "sparse_mode": 3, "block_size": 16,
    },
    "npu_transpose_batchmatmul": {
        "input": half(2, 3, 64), "weight": half(3, 64, 64), "perm_x1": (1, 0, 2),
    },
    "npu_top_k_top_p": {"logits": half(1, 2000), "k": ints(1024)},
    "draw": {"logits": torch.ones(2, 5), "uniform": torch.zeros(2)},
    "npu_quant_matmul": {
        "x1": half(2, 8).char(), "x2": half(8, 3).char(), "scale": torch.ones(3),
        "output_dtype": torch.bfloat16,
    },
    "npu_weight_quant_batchmatmul": {
        "x": half(2, 96), "weight": half(96, 8).char(), "antiquant_scale": half(2, 8),
        "antiquant_group_size": 64,
    },
}  # fmt: skip
ATTENTION, SCATTER = "npu_fused_infer_attention_score", "npu_scatter_pa_kv_cache"
LATENT = {
    "query": half(3, 4, 512), "key": half(2, 16, 512), "value": half(2, 16, 512), "num_heads": 4,
    "query_rope": half(3, 4, 64), "key_rope": half(2, 16, 64), "num_key_value_heads": 1,
}  # fmt: skip
SINGLE = {"query": half(2, 6, 64), "actual_seq_lengths": [1, 2]}
HUGE = torch.empty(1 << 20, 16, 128, dtype=torch.bfloat16, device="meta")
WIDE = {"input": half(1, 128, 512), "weight": half(1, 1, 64).expand(128, 512, 64)}
SPOILED = [
    ("npu_rms_norm", {"gamma": half(7)}, "gamma matches"),
    ("npu_add_rms_norm", {"gamma": torch.ones(8)}, "share a dtype"),
    ("npu_add_rms_norm", {"x2": half(1, 8)}, "one shape"),
    ("npu_rms_norm", {"input": half(8)}, "two dimensions"),
    ("npu_swiglu", {"input": half(2, 16)[:, :8]}, "contiguous"),
    ("npu_top_k_top_p", {"p": half(1).fill_(1.5)}, "0 to 1"),
    ("npu_weight_quant_batchmatmul", {"inner_precise": 2}, "0 or 1"),
    ("npu_swiglu", {"input": half(2, 7)}, "even"),
    ("npu_mrope", {"positions": ints(0, 4)}, "inside the cache"),
    ("npu_mrope", {"cos_sin_cache": half(4, 16)}, "multiples of 32"),
    ("npu_mrope", {"rotary_mode": "interleaved"}, "half or interleave"),
    ("npu_mrope", {"mrope_section": [16, 8, 8]}, "not implement `mrope_section`"),
    ("linear", {"weight": half(8, 3)}, "N, K"),
    ("linear", {"bias": half(2)}, "bias"),
    ("embedding", {"ids": ints(3)}, "inside the table"),
    ("embedding", {"ids": ints(-1)}, "inside the table"),
    (SCATTER, {"slot_mapping": ints(0, -1)}, "inside the cache"),
    (SCATTER, {"slot_mapping": ints(0, 16)}, "inside the cache"),
    (SCATTER, {"slot_mapping": ints(3, 3)}, "distinct"),
    (SCATTER, {"key": half(2, 2, 64)[:, :1]}, "contiguous"),
    (SCATTER, {"cache_mode": "PA_NZ"}, "Norm"),
    (ATTENTION, {"query": half(3, 6, 32)}, "head size"),
    (ATTENTION, {"num_key_value_heads": 4}, "share each KV head"),
    (ATTENTION, {"num_key_value_heads": 3}, "Nkv"),
    (ATTENTION, {"actual_seq_lengths": [4, 3]}, "running total"),
    (ATTENTION, {"actual_seq_lengths": [1, 2]}, "ends at"),
    (ATTENTION, {"actual_seq_lengths_kv": [33, 1]}, "covers the longest"),
    (ATTENTION, {"actual_seq_lengths_kv": [32, 17]}, "block ids"),
    (ATTENTION, {"actual_seq_lengths_kv": [32]}, "each request"),
    (ATTENTION, {"block_table": ints([0, 1], [0, 1]).long()}, "int32"),
    (ATTENTION, {"block_table": ints([0, 1], [0, 1], [0, 1])}, "one row for each"),
    (ATTENTION, {"inner_precise": 1}, "inner_precise"),
    (ATTENTION, SINGLE | {"sparse_mode": 4, "pre_tokens": 30}, "band is ignored"),
    (ATTENTION, SINGLE | {"key": HUGE, "value": HUGE}, "elements"),
    (ATTENTION, {"query_rope": half(3, 6, 64)}, "128 or 512"),
    (ATTENTION, LATENT | {"key_rope": None}, "as a pair"),
    (ATTENTION, LATENT | {"query_rope": None, "key_rope": None}, "64, 128 or 192"),
    (ATTENTION, LATENT | {"query_rope": half(3, 4, 32)}, "D = 64"),
    (ATTENTION, LATENT | {"query_rope": half(3, 4, 192)[..., 128:]}, "rope inputs are contiguous"),
    (ATTENTION, LATENT | {"query": half(3, 6, 512), "num_heads": 6}, "128 heads"),
    (ATTENTION, LATENT | {"num_key_value_heads": 2}, "one KV head"),
    ("npu_transpose_batchmatmul", {"perm_y": (0, 1, 2)}, "perm_y"),
    ("npu_transpose_batchmatmul", {"perm_x1": None}, "share B and K"),
    ("npu_transpose_batchmatmul", WIDE, "at most 65535"),
    (SCATTER, {"slot_mapping": ints(0, 1, 2, 3)[::2]}, "slots are contiguous"),
    (ATTENTION, {"block_size": 32}, "block_size"),
    (ATTENTION, {"atten_mask": None}, "triangle"),
    (ATTENTION, {"atten_mask": MASK[:5, :9]}, "2048 x 2048"),
    (ATTENTION, {"atten_mask": MASK == 0}, "above the diagonal"),
    (ATTENTION, {"pse_shift": half(1)}, "not implement `pse_shift`"),
    (ATTENTION, {"key": half(2, 16, 128).char(), "value": half(2, 16, 128).char()}, "BNSD"),
    ("npu_top_k_top_p", {"k": ints(2000)}, "1 to 1024"),
    ("npu_top_k_top_p", {"k": None}, "p or k"),
    ("npu_top_k_top_p", {"p": torch.ones(1)}, "dtype"),
    ("draw", {"uniform": torch.zeros(1)}, "each row"),
    ("npu_quant_matmul", {"output_dtype": None}, "default is int8"),
    ("npu_quant_matmul", {"scale": torch.ones(2)}, "length 1 or N"),
    ("npu_quant_matmul", {"output_dtype": 5, "bias": torch.ones(3)}, "bias"),
    ("npu_weight_quant_batchmatmul", {"antiquant_group_size": 96}, "below K"),
    ("npu_weight_quant_batchmatmul", {"antiquant_group_size": 32}, "groups, N"),
    ("npu_weight_quant_batchmatmul", {"bias": half(8)}, "float32 for bfloat16"),
]


@pytest.mark.parametrize(
    ("name", "change", "rule"), SPOILED, ids=[f"{n} {r}" for n, _, r in SPOILED]
)
def test_a_broken_rule_is_named(name, change, rule):
    operator = ops.OPERATORS[name]
    operator.contract(**LEGAL[name])
    with pytest.raises(ops.ContractError, match=f"{name}.*{rule}"):
        operator(**LEGAL[name] | change)


def test_only_the_host_takes_float32_attention():
    call = LEGAL[ATTENTION] | {
        name: LEGAL[ATTENTION][name].float() for name in ("query", "key", "value")
    }
    ops.OPERATORS[ATTENTION].contract(**call)
    with ops.card_rules(), pytest.raises(ops.ContractError, match="half"):
        ops.OPERATORS[ATTENTION](**call)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
def test_a_packed_weight_is_still_the_weight(dtype, inference):
    plain = (torch.randn(70, 33) * 30).to(dtype)
    packed = torch.nn.Parameter(ops.npu_format_cast(plain, ops.NZ), requires_grad=False)
    panels = packed.panels.data_ptr()
    with torch.inference_mode(inference):
        assert isinstance(packed, torch.nn.Parameter)
        assert (packed.shape, packed.dtype) == (plain.shape, dtype)
        assert torch.equal(ops.npu_format_cast(packed, ops.ND), plain)
        assert torch.equal(packed.float().mul_(2), plain.float() * 2)
        assert torch.equal(packed.T[3:5] + 1, plain.T[3:5] + 1)
        packed.data.copy_(plain.flip(0))
        assert torch.equal(packed, plain.flip(0))
        assert packed.panels.data_ptr() == panels
        with pytest.raises(RuntimeError, match="in part"):
            packed.data.narrow(0, 0, 9)[1:].copy_(plain[:8])
        packed[:8] = plain[:8]
        assert torch.equal(packed, torch.cat([plain[:8], plain.flip(0)[8:]]))
