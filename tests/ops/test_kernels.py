"""Every host kernel against its plain formula, on seeded shapes that straddle tiles and blocks."""

import random

import pytest
import torch

from ascend_ref import ops
from ascend_ref.ops import formulas
from tests.ops.support import agrees, fenced, normal

every_dtype = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str
)
WIDTHS = (1, 7, 32, 33, 100, 576)


@every_dtype
def test_norms_and_swiglu(dtype):
    for rows in (1, 3, 70):
        for width in WIDTHS:
            x, other, gamma = (normal(s, dtype) for s in [(rows, width), (rows, width), (width,)])
            agrees(ops.npu_rms_norm, x, gamma, 1e-5)
            agrees(ops.npu_add_rms_norm, x, other, gamma)
            agrees(ops.npu_swiglu, normal((rows, 2 * width), dtype, 8))
    strided = normal((5, 6, 128), dtype)[:, :4, :64]
    agrees(ops.npu_rms_norm, strided, normal((64,), torch.float32))
    agrees(ops.npu_rms_norm, strided, normal((4, 64), dtype))
    agrees(ops.npu_swiglu, strided.contiguous(), 1)


@every_dtype
@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rope(dtype, mode):
    for head, rotary in ((64, 64), (128, 32), (96, 64), *[(64, 48)] * (dtype == torch.float32)):
        query, key, _ = normal((37, 5 * head), dtype).split([3 * head, head, head], 1)
        cache, positions = normal((50, rotary), dtype), torch.randint(50, (37,))
        positions[0] = 49
        agrees(ops.npu_mrope, positions, query, key, cache, head, rotary_mode=mode)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8], ids=str)
def test_scatter_writes_its_slots_and_no_others(dtype):
    key, value = (normal((40, 3, 64), dtype, 20) for _ in range(2))
    ours = [normal((4, 16, 3, 64), dtype, 20) for _ in range(2)]
    theirs, slots = [cache.clone() for cache in ours], torch.randperm(64)[:40].int()
    ops.npu_scatter_pa_kv_cache(key, value, *ours, slots, cache_mode="Norm")
    formulas.npu_scatter_pa_kv_cache(key, value, *theirs, slots)
    assert all(map(torch.equal, ours, theirs))


@every_dtype
def test_linear(dtype):
    for rows in (*range(9), 13, 32, 151, 513):
        columns, length = random.choice((1, 15, 16, 48, 65, 200)), random.choice(WIDTHS)
        x, weight = normal((rows, length), dtype), normal((columns, length), dtype, length**-0.5)
        bias = normal((columns,), dtype) if rows % 2 else None
        for form in (weight, weight.T.contiguous().T, ops.npu_format_cast(weight, ops.NZ)):
            agrees(ops.linear, x, form, bias)
    agrees(ops.linear, normal((2, 3, 2 * length), dtype)[..., ::2], form)


@every_dtype
def test_add_linear_changes_only_its_columns(dtype):
    for rows in (1, 2, 7, 32, 151):
        columns, length = random.choice((1, 48, 65, 200)), random.choice((1, 7, 16, 64))
        y, low = normal((rows, 5 + columns + 3), dtype), normal((rows, 3, length), dtype)
        weight, expected = normal((columns, length), dtype, length**-0.5), y.double()
        expected[:, 5:-3] += low[:, 2].double() @ weight.double().T
        ops.add_linear(y[:, 5:-3], low[:, 2], ops.npu_format_cast(weight, ops.NZ))
        rounding = max(torch.finfo(dtype).eps, 1e-5)
        torch.testing.assert_close(y.double(), expected, rtol=rounding, atol=2e-5)


def test_a_row_of_a_product_does_not_depend_on_the_batch():
    """Long enough for several chunks, which each size of batch and team cuts differently."""
    x = normal((200, 2333), torch.float32)
    weight = ops.npu_format_cast(normal((150, 2333), torch.float32, 0.02), ops.NZ)
    whole = agrees(ops.linear, x, weight)
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        assert all(torch.equal(ops.linear(x[:n], weight), whole[:n]) for n in (*range(1, 15), 33))


@every_dtype
def test_embedding(dtype):
    table, ids = normal((77, 33), dtype), torch.tensor([[76, 0, 5], [64, 63, 5]])
    for form in (table, ops.npu_format_cast(table, ops.NZ)):
        assert torch.equal(ops.embedding(ids, form), table[ids])
        assert torch.equal(ops.embedding(ids.int(), form), table[ids])


@every_dtype
def test_argmax_takes_the_first_maximum(dtype):
    for size in (*WIDTHS, 5000):
        logits = fenced(torch.randint(-9, 0, (9, size)).to(dtype))
        logits[0] = -torch.inf
        assert torch.equal(ops.argmax(logits), formulas.argmax(logits))


@every_dtype
def test_forbid_and_standing(dtype):
    for size in (*WIDTHS, 5000):
        padded, words = normal((9, 3 + size), dtype, 4), -(-size // 32)
        masks = fenced(torch.randint(-(2**31), 2**31, (9, words), dtype=torch.int32))
        masks[:, 0] |= 1
        bits = [[word >> bit & 1 for word in row for bit in range(32)] for row in masks.tolist()]
        expected = padded.clone()
        expected[:, 3:][torch.tensor(bits)[:, :size] == 0] = -torch.inf
        logits = ops.forbid(padded[:, 3:], masks)
        assert torch.equal(padded, expected)
        _, peak, spread = agrees(ops.standing, logits, torch.randint(size, (9,)))
        torch.testing.assert_close(peak + spread, logits.float().logsumexp(1, keepdim=True))


@pytest.mark.parametrize("draw", [ops.draw, formulas.draw], ids=["host", "formula"])
def test_draw_inverts_the_distribution(draw):
    for size in (*WIDTHS, 5000):
        logits, uniform = normal((200, size), torch.float32, 3), torch.rand(200)
        logits[:, 1:][torch.rand(200, size - 1) < 0.5] = -torch.inf
        logits[:4] = logits[:4].flip(1)
        uniform[:4] = torch.tensor([0, 0, 1, 1 - 2**-24])
        tokens = draw(logits, uniform).long().unsqueeze(1)
        chances = logits.double().softmax(1)
        own, through = chances.gather(1, tokens)[:, 0], chances.cumsum(1).gather(1, tokens)[:, 0]
        assert (own > 0).all()
        assert ((through - own - 1e-5 <= uniform) & (uniform <= through + 1e-5)).all()
    hopeless = torch.tensor([-torch.inf, torch.nan, torch.inf]).unsqueeze(1).repeat(1, 45)
    assert all(0 <= token < 45 for token in draw(hopeless, torch.rand(3)).tolist())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_top_k_top_p(dtype):
    for size in (*WIDTHS, 5000):
        logits = normal((24, size), dtype, 3)
        logits[:8] = logits[:8].round()  # many ties
        logits[8:12, 1::2] = -torch.inf
        k, p = torch.randint(1, min(size, 1024) + 1, (24,)).int(), torch.rand(24).to(dtype)
        p[0], p[1] = 0, 1
        assert torch.equal(
            ops.npu_top_k_top_p(logits, None, k), formulas.npu_top_k_top_p(logits, None, k)
        )
        for limit in (None, k):  # the sums are float32, so the cut lies between those for p ± 1e-5
            result = ops.npu_top_k_top_p(logits, p, limit)
            assert (formulas.npu_top_k_top_p(logits, p.double() - 1e-5, limit) <= result).all()
            assert (formulas.npu_top_k_top_p(logits, p.double() + 1e-5, limit) >= result).all()
    hopeless = torch.tensor([-torch.inf, torch.nan, torch.inf]).unsqueeze(1).repeat(1, 45).to(dtype)
    result = ops.npu_top_k_top_p(hopeless, p[-3:], torch.full((3,), 5).int())
    torch.testing.assert_close(result, hopeless, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_quantizing_activations(dtype):
    for width in WIDTHS:
        x = normal((9, width), dtype, 3)
        x[0] = 0
        agrees(ops.npu_dynamic_quant, x)
        for count in (1, width):
            scales, zeros = normal((count,), dtype, 30), normal((count,), dtype, 9).round()
            agrees(
                ops.npu_quantize, x, scales, zeros if width % 2 else None, torch.qint8, -1, False
            )


def integers(*shape, limit=128, dtype=torch.int8):
    return fenced(torch.randint(-limit, limit, shape, dtype=dtype))


def test_w8a8():
    for rows in (*range(1, 9), 32, 151):
        columns, length = random.choice((1, 15, 48, 65, 200)), random.choice(WIDTHS)
        x, weight = integers(rows, length), integers(length, columns)
        scale, by_row = normal((columns,), torch.float32, 1e-4), normal((rows,), torch.float32)
        for form in (weight, ops.npu_format_cast(weight, ops.NZ)):
            agrees(
                ops.npu_quant_matmul, x, form, scale, pertoken_scale=by_row,
                bias=normal((columns,), torch.float32), output_dtype=torch.bfloat16,
            )  # fmt: skip
            words = ops.npu_trans_quant_param(scale[: 1 if rows % 2 else None])
            agrees(
                ops.npu_quant_matmul, x, form, words,
                bias=integers(columns, limit=9999, dtype=torch.int32), output_dtype=torch.float16,
            )  # fmt: skip


def test_w8a8_is_exact_at_the_extremes():
    for x, w in ((-128, -128), (127, -128), (-128, 127), (127, 127)):
        rows, weight = torch.full((7, 4097), x).char(), torch.full((4097, 20), w).char()
        bias = torch.full((20,), 3 - 4097 * x * w).int()
        out = ops.npu_quant_matmul(
            rows, weight, torch.ones(1), bias=bias, output_dtype=torch.float16
        )
        assert (out == 3).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [8, 4])
def test_weight_only(width, dtype):
    for rows in (*range(1, 9), 32, 151):
        columns, length = random.choice((8, 48, 72, 200)), random.choice((129, 200, 576, 1700))
        weight, group = (
            integers(length, columns, limit=2 ** (width - 1)),
            random.choice((0, 32, 128)),
        )
        if width == 4:
            values, weight = weight, ops.npu_convert_weight_to_int4pack(weight.int())
            assert torch.equal(formulas.unpack_int4(weight), values)
        shape = (-(-length // group), columns) if group else random.choice([(1,), (columns,)])
        scale, extras = normal(shape, dtype, 0.1 / 2**width), [None] * 4
        if rows % 2:
            extras[0] = normal(shape, dtype, 4)
            extras[3] = normal((columns,), torch.float32 if dtype == torch.bfloat16 else dtype)
        packed, x = ops.pack_quantized(weight), normal((rows, length), dtype)
        assert torch.equal(packed, weight)
        for form in (weight, packed):
            agrees(ops.npu_weight_quant_batchmatmul, x, form, scale, *extras, group)
