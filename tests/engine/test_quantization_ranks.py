"""Quantized layers cut between ranks compute what one rank does."""

import random
from dataclasses import replace

import pytest
import torch

from ascend_ref.quantization.schemes import Product
from ascend_ref.quantization.shards import input_share
from ascend_ref.quantization.weights import round_to_nearest
from tests.engine.test_quantization import (
    EXACT,
    GRAPHS,
    PROMPTS,
    ROUNDED,
    dequantized,
    edited,
    engine,
    error,
    quantize_head,
    rounded_model,
    shift_a_norm,
)
from tests.fixtures.make import HERE, SOURCE
from tools import oracle, tiny
from tools.ranks import Ranks

thorough = pytest.mark.thorough


def ranks(checkpoint, count=2, **options):
    options |= {"tokenizer": SOURCE, "dtype": "float16", "compilation_config": GRAPHS}
    return Ranks(str(HERE / checkpoint), tensor_parallel_size=count, **options)


def test_any_cut_between_inputs_adds_up():
    random.seed(0), torch.manual_seed(0)
    for _ in range(40):
        count, size = random.choice([2, 3, 8]), random.choice([8, 32, 48, 96, 128])
        bits, group = random.choice([4, 8]), random.choice([0, 32, 128])
        weight = round_to_nearest(torch.randn(8, count * size) / 30, torch.float16, bits, group)
        x = ordered = torch.randn(2, count * size).half()
        weight = replace(weight, zeros=torch.randint_like(weight.zeros, -8, 8))
        if weight.group and random.random() < 0.5:
            weight = replace(weight, order=torch.randperm(count * size))
            ordered = x[:, weight.order]
        shares = [input_share(weight, rank * size, (rank + 1) * size) for rank in range(count)]
        parts = zip(shares, x.split(size, 1), strict=True)
        total = sum(Product([share], x.dtype, x.device)(own).float() for share, own in parts)
        torch.testing.assert_close(total, ordered.float() @ weight.restored().T, atol=0.01, rtol=0)


@pytest.mark.parametrize("count", [2, pytest.param(4, marks=thorough)])  # 4 share 2 KV heads
def test_static_scales_biases_and_an_int8_cache(count):
    with ranks("modelslim-w8a8-c8", count) as llm:
        assert error(llm, dequantized("modelslim-w8a8-c8")) < ROUNDED


@thorough
@pytest.mark.parametrize("fixture", ["gptq-4bit", "awq", "compressed-w4a16", "compressed-fp8"])
def test_weight_only_formats_equal_one_rank(fixture):
    params = oracle.greedy(1, prompt_logprobs=0)
    with ranks(fixture) as llm:
        ours, theirs = (oracle.generate(e, PROMPTS[2:], params)[0] for e in (llm, engine(fixture)))
    for a, b, token in zip(
        *(o.prompt_logprobs[1:] for o in (ours, theirs)), PROMPTS[2][1:], strict=True
    ):
        assert a[token].logprob == pytest.approx(b[token].logprob, abs=EXACT)


@thorough
@pytest.mark.parametrize(
    ("fixture", "change", "limit"),
    [("modelslim-w8a16", shift_a_norm, EXACT), ("modelslim-w8a8", quantize_head, ROUNDED)],
)
def test_added_biases_float_layers_and_a_quantized_head(fixture, change, limit, tmp_path):
    with ranks(edited(fixture, tmp_path, change)) as llm:
        assert error(llm, dequantized(fixture)) < limit


@thorough
@pytest.mark.parametrize(
    ("family", "option", "bits", "group", "limit"),
    [("llama", "w8a8_dynamic", 8, 0, 0.15), ("phi3", "w4a16", 4, 32, EXACT)],  # fused on disk
)
def test_at_load_with_a_tied_table(family, option, bits, group, limit):
    folder = tiny.tiny_model(family, tie_word_embeddings=True, pad_token_id=None)
    with ranks(folder, quantization=option) as llm:
        assert error(llm, rounded_model(folder, bits, group)) < limit
