"""The host's attention against its formula, and the promise that batching changes no bit."""

import random
from itertools import accumulate

import pytest
import torch

from ascend_ref import ops
from tests.ops.support import MASK, agrees, fenced, normal


def paged(lengths, width, dtype, block_size):
    """Caches that hold NaN wherever no request may look, and a table that ends in nonsense."""
    counts = [-(-length // block_size) for length in lengths]
    order = iter(torch.randperm(sum(counts) + 1).tolist())
    table = torch.full((len(lengths), max(counts) + 1), -7, dtype=torch.int32)
    blank = torch.nan if dtype.is_floating_point else 127
    caches = torch.full((2, sum(counts) + 1, block_size, width), blank, dtype=dtype)
    for request, length in enumerate(lengths):
        for index in range(counts[request]):
            table[request, index] = block = next(order)
            used = min(block_size, length - index * block_size)
            caches[:, block, :used] = torch.randn(2, used, width) * (40 if blank == 127 else 1)
    return *map(fenced, caches), {"block_table": fenced(table), "block_size": block_size}


BATCHES = [
    [(1, 1)],
    [(1, 1300)],
    [(2, 4200), (0, 0), (1, 0), (5, 700)],
    [(1, n) for n in (31, 32, 33, 127, 128, 129, 513, 600, 2, 3, 4, 5, 6, 7, 8, 9)] * 2,
    [(200, 200), (0, 0), (1, 77), (65, 300), (3, 3), (97, 97), (0, 9), (30, 10), (0, 0)],
]


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.bfloat16, 64), (torch.float16, 192), (torch.float32, 128)], ids=str
)
@pytest.mark.parametrize("mode", [0, 3, 4])
def test_paged_attention(dtype, size, mode):
    for batch in BATCHES:
        heads, group = random.choice([(1, 1), (3, 3), (2, 7), (1, 64), (4, 1)])
        counts, lengths = zip(*batch, *[(2, 2)] * (mode == 4), strict=True)  # as the runner pads
        key, value, paging = paged(lengths, heads * size, dtype, random.choice((16, 128)))
        agrees(
            ops.npu_fused_infer_attention_score,
            normal((sum(counts), heads * group, size), dtype, 2),
            key,
            value,
            actual_seq_lengths=list(accumulate(counts)),
            actual_seq_lengths_kv=list(lengths),
            num_heads=heads * group,
            num_key_value_heads=heads,
            scale=size**-0.5,
            input_layout="TND",
            sparse_mode=mode,
            atten_mask=MASK if mode else None,
            pre_tokens=random.choice((0, 15, 100, 650)),
            next_tokens=random.choice((0, 0, 9)),
            **paging,
        )


@pytest.mark.parametrize("mode", [0, 3])
def test_unpaged_attention_into_given_outputs(mode):
    query, key, value = (normal((n, h, 64), torch.bfloat16) for n, h in [(60, 4), (90, 2), (90, 2)])
    options = {
        "actual_seq_lengths": [1, 1, 40, 60],
        "actual_seq_lengths_kv": [20, 20, 59, 90],
        "num_heads": 4,
        "num_key_value_heads": 2,
        "scale": 0.125,
        "input_layout": "TND",
        "sparse_mode": mode,
        "atten_mask": MASK if mode else None,
    }
    expected, _ = agrees(ops.npu_fused_infer_attention_score, query, key, value, **options)
    out = [fenced(query), torch.empty(0)]
    ops.npu_fused_infer_attention_score_out(query, key, value, workspace=None, out=out, **options)
    assert torch.equal(out[0], expected)


def call(heads, kv_heads, size, rope, dtype, lengths, tokens):
    """The tensors and options of one paged call, with `rope` more channels in its scores."""
    key, value, options = paged(lengths, kv_heads * size, dtype, 16)
    query = normal((tokens, heads, size), dtype, 2)
    if rope:
        options["query_rope"] = normal((tokens, heads, rope), dtype)
        ropes = value.unflatten(2, (kv_heads, size))[..., :rope]
        options["key_rope"] = fenced(ropes.flatten(2).contiguous())
    options |= {"num_heads": heads, "num_key_value_heads": kv_heads, "scale": size**-0.5}
    options |= {"input_layout": "TND", "atten_mask": MASK, "sparse_mode": 3}
    return (query, key, key if size == 512 else value), options


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "dtype"),
    [
        (16, 1, 512, torch.bfloat16),
        (128, 1, 512, torch.bfloat16),
        (1, 1, 512, torch.float32),
        pytest.param(6, 3, 128, torch.float16, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_latent_attention(heads, kv_heads, size, dtype):
    for batch in ([(1, 600)], [(0, 0), (14, 70), (1, 129), (3, 3)]):
        counts, lengths = zip(*batch, strict=True)
        tensors, options = call(heads, kv_heads, size, 64, dtype, lengths, sum(counts))
        totals = list(accumulate(counts))
        options |= {"actual_seq_lengths": totals, "actual_seq_lengths_kv": list(lengths)}
        agrees(ops.npu_fused_infer_attention_score, *tensors, **options)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "rope", "dtype", "window"),
    [
        (9, 3, 64, 0, torch.bfloat16, None),
        (7, 1, 128, 0, torch.float32, None),  # no rounding of the output hides a difference
        (2, 2, 128, 0, torch.float32, 530),
        (2, 1, 512, 64, torch.float32, None),
    ],
    ids=str,
)
def test_a_row_has_the_same_bits_in_any_step(heads, kv_heads, size, rope, dtype, window):
    length = 1100
    (query, *caches), options = call(heads, kv_heads, size, rope, dtype, [length], length)
    table, turned = options.pop("block_table"), options.pop("query_rope", None)
    if window:
        options |= {"sparse_mode": 4, "pre_tokens": window, "next_tokens": 0}

    def attend(spans):
        rows = torch.cat([torch.arange(*span) for span in spans])
        return rows, ops.npu_fused_infer_attention_score(
            query[rows], *caches, block_table=table.repeat(len(spans), 1),
            query_rope=turned[rows] if rope else None,
            actual_seq_lengths=list(accumulate(stop - start for start, stop in spans)),
            actual_seq_lengths_kv=[stop for _, stop in spans], **options,
        )[0]  # fmt: skip

    whole = attend([(0, length)])[1]
    for _ in range(30):
        torch.set_num_threads(random.choice((1, 2, 3)))
        stops = random.choices(
            (1, 63, 65, 512, 513, 700, 1025, length), k=random.choice((1, 1, 40))
        )
        spans = [(max(stop - random.choice((1, 1, 1, 2, 5, 70)), 0), stop) for stop in stops]
        rows, found = attend(spans + [(0, 2)] * bool(window))
        assert torch.equal(found, whole[rows])


def test_an_encoders_batch():
    totals = list(accumulate([1, 15, 16, 17, 64, 200, 530]))
    tensors = (normal((totals[-1], 3, 64), torch.bfloat16) for _ in "qkv")
    agrees(
        ops.npu_fused_infer_attention_score, *tensors, actual_seq_lengths=totals,
        actual_seq_lengths_kv=totals, num_heads=3, scale=0.125, input_layout="TND",
    )  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_matrix_for_each_head(dtype):
    for tokens, heads, depth, size in [(1, 2, 128, 512), (101, 3, 512, 128), (7, 1, 64, 128)]:
        x = normal((tokens, heads, depth + 64), dtype)[..., 64:]
        weight = normal((heads, depth, size), dtype, depth**-0.5)
        product = agrees(ops.npu_transpose_batchmatmul, x, weight, perm_x1=(1, 0, 2))
        alone = ops.npu_transpose_batchmatmul(x[-1:].transpose(0, 1), weight)
        assert torch.equal(alone, product[-1:])


def test_a_cache_write_of_two_widths():
    rows = [normal((3, 1, size), torch.bfloat16) for size in (512, 64)]
    caches = [fenced(torch.zeros(2, 16, 1, size, dtype=torch.bfloat16)) for size in (512, 64)]
    slots = torch.tensor([31, 0, 17])
    ops.npu_scatter_pa_kv_cache(*rows, *caches, slots, cache_mode=None)
    for new, cache in zip(rows, caches, strict=True):
        assert torch.equal(cache.flatten(0, 1)[slots], new)
        assert cache.count_nonzero() == new.count_nonzero()


def test_int8_cache():
    lengths = [1, 0, 129, 700]
    key, value, options = paged(lengths, 3 * 64, torch.int8, 32)
    for name in ("key", "value"):
        options[f"{name}_antiquant_scale"] = normal((1, 3, 1, 64), torch.bfloat16, 0.02)
        options[f"{name}_antiquant_offset"] = normal((1, 3, 1, 64), torch.bfloat16, 5)
    agrees(
        ops.npu_fused_infer_attention_score, normal((4, 9, 1, 64), torch.bfloat16), key, value,
        actual_seq_lengths_kv=lengths, num_heads=9, num_key_value_heads=3, scale=0.125,
        input_layout="BNSD", **options,
    )  # fmt: skip
