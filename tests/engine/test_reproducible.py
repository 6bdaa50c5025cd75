"""With VLLM_BATCH_INVARIANT=1, a request's logprobs keep every bit however it is scheduled."""

import pytest
import torch
from vllm import EngineArgs, SamplingParams, envs

from tools.adapters import tiny_adapter
from tools.oracle import check, generate
from tools.ranks import Ranks
from tools.tiny import engine, random_prompt, tiny_model
from tools.tiny_deepseek import V3

LENGTHS = (250, 1, 120, 255, 127, 60)
OWN = {"seed": 9, "max_model_len": 512, "max_num_seqs": 6}  # no other test's engine will do
ALONE = {"enforce_eager": True, "enable_prefix_caching": False, "max_num_batched_tokens": 512}
CROWDED = {"num_gpu_blocks_override": 6, "max_num_batched_tokens": 45, "disable_log_stats": False}
CROWDED["compilation_config"] = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [2, 8, 45]}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
CASES = {  # the model, the options of both engines, and those of the crowded one
    "bfloat16": ({}, {}, {}),
    "float32": ({}, {"dtype": "float32"}, {}),
    "w4a16": ({}, {"dtype": "float16", "quantization": "w4a16"}, {}),
    "w8a8": ({}, {"quantization": "w8a8_dynamic"}, {}),
    "lora": ({}, {"enable_lora": True, "max_loras": 3}, {}),
    "ngram": ({}, {}, {"speculative_config": NGRAM}),
    "window": ({"family": "mistral", "sliding_window": 100}, {"dtype": "float32"}, {}),
    "experts": ({"family": "qwen3_moe", **EXPERTS}, {"dtype": "float32"}, {}),
    "latent": ({"family": "deepseek_v3", **V3}, {}, {}),
}
IN_CI = ("bfloat16", "w4a16")


@pytest.fixture(autouse=True)
def switch(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    envs.disable_envs_cache()  # an engine's start makes vLLM remember the environment
    yield
    envs.disable_envs_cache()


def sampling(number):
    """Neighbours that make the sampler take every one of its routes."""
    kinds = [
        {"temperature": 0, "logprobs": 2},
        {"temperature": 0.7, "top_k": 20, "logprobs": 20, "prompt_logprobs": 3},
        {"top_p": 0.8, "logprobs": 5, "repetition_penalty": 1.2, "min_p": 0.01},
    ]
    return SamplingParams(max_tokens=24, ignore_eos=True, seed=number, **kinds[number % 3])


def bits(output):
    return output.outputs[0].token_ids, output.outputs[0].logprobs, output.prompt_logprobs


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in IN_CI else pytest.mark.thorough) for n in CASES]
)
def test_a_request_is_the_same_alone_and_in_a_crowd(name):
    shape, both, extra = CASES[name]
    model, options = tiny_model(**shape), {"dtype": "bfloat16", **OWN, **both}
    single, busy = engine(model, **options, **ALONE), engine(model, **options, **CROWDED, **extra)
    prompts = [random_prompt(length) for length in LENGTHS]
    params, adapters = [sampling(number) for number in range(6)], [None] * 6
    if name == "lora":
        adapters = [None, tiny_adapter(r=3), tiny_adapter(seed=1, r=16)] * 2
    expected = [
        bits(generate(single, [prompt], own, lora_request=adapter)[0])
        for prompt, own, adapter in zip(prompts, params, adapters, strict=True)
    ]

    first = generate(busy, prompts, params, lora_request=adapters if any(adapters) else None)
    assert list(map(bits, first)) == expected
    counters = {metric.name: metric for metric in busy.get_metrics()}
    assert counters["vllm:num_preemptions"].value > 0
    for _ in range(2):
        (again,) = generate(busy, prompts[:1], params[0])
        assert bits(again) == expected[0]
    assert again.num_cached_tokens == 128
    if name in ("bfloat16", "float32"):
        check(busy, prompts[:2])


@pytest.mark.thorough
def test_two_ranks():
    prompts, params = [*map(random_prompt, LENGTHS)], [*map(sampling, range(6))]
    with Ranks(tensor_parallel_size=2, enable_prefix_caching=False) as llm:
        alone = [generate(llm, [p], own)[0] for p, own in zip(prompts, params, strict=True)]
        assert list(map(bits, generate(llm, prompts, params))) == list(map(bits, alone))


def test_by_default_the_same_batches_repeat_on_any_number_of_threads(monkeypatch):
    monkeypatch.delenv("VLLM_BATCH_INVARIANT")
    llm, threads, runs = engine(), torch.get_num_threads(), []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            assert llm.reset_prefix_cache()
            outputs = generate(llm, [*map(random_prompt, LENGTHS)], [*map(sampling, range(6))])
            runs.append(list(map(bits, outputs)))
    finally:
        torch.set_num_threads(threads)
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 4},
        {"runner": "pooling"},
        {"hf_overrides": {"head_dtype": "float32"}},
    ],
)
def test_what_cannot_hold_is_refused(options):
    with pytest.raises(ValueError, match="VLLM_BATCH_INVARIANT cannot hold"):
        EngineArgs(tiny_model(), dtype="bfloat16", **options).create_engine_config()


@pytest.mark.thorough
def test_a_model_with_torchs_own_activation_is_refused():
    with pytest.raises(ValueError, match="it calls torch's"):
        engine(tiny_model("gemma"), **OWN, **ALONE)


@pytest.mark.emulator_only
def test_a_card_is_told_to_be_deterministic():
    import torch_npu

    try:
        check(engine(**OWN, **ALONE), [random_prompt(20)])
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch_npu.npu.set_deterministic_level(0)
