"""The kernels for experts against their formulas, on awkward shapes and any routing."""

import random

import pytest
import torch

from ascend_ref import ops
from ascend_ref.host.graph import HostGraph
from tests.ops.support import agrees, fenced, normal

BF16 = torch.bfloat16
SPLIT = {"split_item": 2, "group_type": 0}


def integers(low, high, *shape, dtype=torch.int32):
    return fenced(torch.randint(low, high, shape, dtype=dtype))


def sort_options(count):
    return {"expert_num": count, "active_expert_range": [0, count], "expert_tokens_num_flag": True}


def test_gating():
    for _ in range(40):
        groups, size = random.choice([1, 1, 2, 8]), random.choice([3, 8, 33, 64])
        opened = random.randint(1, groups)
        options = {"group_count": groups, "k_group": opened, "routed_scaling_factor": 2.5}
        options |= {name: random.randint(0, 1) for name in ("norm_type", "group_select_mode")}
        options["bias"] = random.choice([None, normal(groups * size, torch.float32, 0.1)])
        x = normal((random.choice([1, 70]), groups * size), torch.float32)
        k = random.randint(1, min(8, opened * size))
        agrees(ops.normalize, agrees(ops.npu_moe_gating_top_k, x, k, **options)[0])


def test_the_first_of_equals_wins_and_nan_names_real_experts():
    x = torch.tensor([[0.0, 1, 1, 0, 1, 1], [torch.nan] * 6, [torch.inf, 0, 0, 0, 0, -torch.inf]])
    ids = ops.npu_moe_gating_top_k(x, 2, group_count=2)[1]
    assert ids[0].tolist() == [1, 2] and ids.min() >= 0 and ids.max() < 6


def test_sorting_and_combining():
    for tokens, k, count, width in ((1, 1, 1, 1), (1, 8, 128, 100), (300, 3, 5, 33)):
        x, ids = normal((tokens, width), BF16), integers(0, count, tokens, k)
        ours = ops.npu_moe_init_routing_v2(x, ids, **sort_options(count))
        theirs = ops.npu_moe_init_routing_v2.formula(x, ids, expert_num=count)
        assert all(map(torch.equal, ours[:3], theirs[:3]))
        rows = normal((tokens * k, width), BF16)
        agrees(ops.npu_moe_token_unpermute, rows, ours[1], normal((tokens, k), BF16))


def operands(scheme, count, rows, length, columns):
    x, options = normal((rows, length), BF16, 0.1), {}
    weight = integers(-128, 128, count, length, columns, dtype=torch.int8)
    if scheme == "float":
        weight = normal((count, columns, length), BF16).mT
    elif scheme == "W8A8":
        x = integers(-128, 128, rows, length, dtype=torch.int8)
        options = {"scale": [normal((count, columns), BF16, 1e-5)], "output_dtype": BF16}
        options["per_token_scale"] = [normal(rows, torch.float32)]
    else:
        shape = (count, length // 32, columns) if scheme == "int4" else (count, columns)
        options["antiquant_scale"] = [normal(shape, BF16, 0.01)]
        options["antiquant_offset"] = [normal(shape, BF16)]
    if scheme == "int4":
        weight = integers(-(2**31), 2**31, count, length, columns // 8)
    return x, weight, options


@pytest.mark.parametrize("scheme", ["float", "W8A8", "W8A16", "int4"])
def test_grouped_product(scheme):
    for counts in ([1], [0, 0, 2], [1, 0, 1, 7, 0], [0, 400, 1, 13]):
        for length, columns in ((32, 8), (96, 200), (1024, 328)):
            x, weight, options = operands(scheme, len(counts), sum(counts), length, columns)
            options |= {"group_list": fenced(torch.tensor(counts).cumsum(0)), **SPLIT}
            packed = ops.pack_experts(weight, scheme == "W8A8")
            (y,) = agrees(ops.npu_grouped_matmul, [x], [weight], **options)
            assert torch.equal(ops.npu_grouped_matmul([x], [packed], **options)[0], y)
            assert torch.equal(packed.clone(), weight)


def test_a_replay_survives_routing_that_no_contract_saw():
    x, ids, totals = normal((3, 64), BF16), integers(0, 4, 3, 2), fenced(torch.arange(4))
    index, graph = integers(0, 6, 6), HostGraph()
    weight, probs = ops.pack_experts(normal((4, 64, 64), BF16)), normal((3, 2), BF16)
    graph.capture_begin()
    rows, _, counted, _ = ops.npu_moe_init_routing_v2(x, ids, **sort_options(4))
    (y,) = ops.npu_grouped_matmul([rows], [weight], group_list=totals, **SPLIT)
    ops.npu_moe_token_unpermute(y, index, probs)
    graph.capture_end()
    for _ in range(20):
        for tensor in (ids, totals, index):
            tensor.random_(-(10**6), 10**6)
        graph.replay()
        assert counted[-1] == 6


def test_what_a_card_would_refuse():
    def gate(count=8, k=2, **options):
        ops.npu_moe_gating_top_k(torch.ones(1, count), k, **options)

    def multiply(scheme="float", totals=(1, 3), **changes):
        x, weight, options = operands(scheme, 2, 3, 64, 8)
        options |= {"group_list": torch.tensor(totals), **SPLIT, **changes}
        ops.npu_grouped_matmul([x], [weight], **options)

    def sort(ids):
        ops.npu_moe_init_routing_v2(torch.ones(1, 8), ids, **sort_options(4))

    groups = {"antiquant_scale": [normal((2, 2, 8), BF16)], "antiquant_offset": None}
    for rule, call in {
        "more than two experts": lambda: gate(group_count=4),
        "at most 2048": lambda: gate(65 * 4, group_count=65),
        "hold k experts": lambda: gate(k=5, group_count=2),
        "like x": lambda: gate(bias=torch.ones(8).half()),
        "`renorm` is 0": lambda: gate(renorm=1),
        "experts are int32": lambda: sort(torch.tensor([[1]])),
        "every expert exists": lambda: sort(torch.tensor([[4]]).int()),
        "never fall": lambda: multiply(totals=(3, 1)),
        "inside x": lambda: multiply(totals=(1, 4)),
        "group_type=0": lambda: multiply(group_type=None),
        "scale is torch.bfloat16": lambda: multiply("W8A8", scale=[torch.ones(2, 8)]),
        "only int4": lambda: multiply("W8A16", **groups),
    }.items():
        with pytest.raises(ops.ContractError, match=rule):
            call()
