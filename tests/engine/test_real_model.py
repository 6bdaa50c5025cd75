"""SmolLM2 itself, whose nine heads over three are unlike any tiny model's."""

import pytest

from tools.oracle import check, generate, greedy
from tools.tiny import engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A lighthouse keeper climbed the stairs at dusk, trimmed the wick, and wrote the weather in "
    "her log. Ships that passed in the night knew her only as a flash every ten seconds. "
)


def smol(dtype):
    return engine(MODEL, dtype=dtype, kv_cache_memory_bytes=128 << 20)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_logprobs_match_transformers(dtype):
    llm = smol(dtype)
    tokens = llm.get_tokenizer().encode(TEXT * 6)
    check(llm, [tokens[:5], tokens[:126], tokens[:194]], greedy(5, logprobs=1))


def test_it_knows_things():
    llm = smol("bfloat16")
    prompt = llm.get_tokenizer().encode("The capital of France is")
    assert "Paris" in generate(llm, [prompt], greedy(4))[0].outputs[0].text
