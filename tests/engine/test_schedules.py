"""Seeded schedules of arrivals, aborts and preemptions, with NaN wherever no token has been.

ASCEND_REF_SCHEDULES=500 runs a longer search.
"""

import os
import random

import pytest
import torch
from vllm import SamplingParams

from tools.oracle import TOLERANCE, worst_error
from tools.tiny import engine, random_prompt, tiny_model, worker

TIGHT = {"num_gpu_blocks_override": 8, "max_model_len": 512, "max_num_seqs": 6}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
NGRAM |= {"prompt_lookup_max": 3}
ENGINES = {
    "default": ("llama", {}),
    "window-pieces": (
        "mistral",
        {"compilation_config": {"cudagraph_mode": "FULL_AND_PIECEWISE"}},
    ),
    "ngram-full": (
        "llama",
        {"speculative_config": NGRAM, "compilation_config": {"cudagraph_mode": "FULL"}},
    ),
    "window-ngram-sync": ("mistral", {"speculative_config": NGRAM, "async_scheduling": False}),
}
LENGTHS = (1, 2, 60, 120, 127, 128, 129, 250, 255, 256, 257, 380, 500, 511)


def draw_request(rng):
    stem = random_prompt(512, seed=rng.randrange(3))  # few stems, so that prefixes are shared
    length = rng.choice(LENGTHS)
    prompt = stem[:length] if rng.random() < 0.7 else (stem[:5] * 103)[:length]
    params = SamplingParams(
        max_tokens=rng.choice((1, 2, 9, 20)),
        temperature=rng.choice((0, 0, 0.8)),
        seed=rng.randrange(9),
        logprobs=1,
        prompt_logprobs=rng.choice((None, None, None, 0)),
        allowed_token_ids=rng.choice((None, stem[:2])),  # a small alphabet makes drafts land
        ignore_eos=True,
    )
    return prompt, params


@pytest.mark.parametrize("name", ENGINES)
def test_every_token_matches_transformers(name):
    family, options = ENGINES[name]
    model = tiny_model(family, **({"sliding_window": 100} if family == "mistral" else {}))
    llm = engine(model, **TIGHT, **options)
    core = llm.llm_engine
    for seed in range(int(os.environ.get("ASCEND_REF_SCHEDULES", 8))):
        rng = random.Random(f"{name}{seed}")
        assert llm.reset_prefix_cache()
        for layer in worker(llm).attention:
            layer.keys.fill_(torch.nan)
            layer.values.fill_(torch.nan)
        live, done, arrivals = {}, [], 0
        while arrivals < 8 or core.has_unfinished_requests():
            if arrivals < 8 and rng.random() < 0.5:
                arrivals += 1
                prompt, params = draw_request(rng)
                live[f"{seed}.{arrivals}"] = params
                core.add_request(f"{seed}.{arrivals}", {"prompt_token_ids": prompt}, params)
            if live and rng.random() < 0.04:
                live.pop(aborted := rng.choice(list(live)))
                core.abort_request([aborted])
            if core.has_unfinished_requests():
                done += [(out, live.pop(out.request_id)) for out in core.step() if out.finished]
        assert not live
        for output, params in done:
            length = len(output.prompt_token_ids)
            assert len(output.outputs[0].token_ids) == min(params.max_tokens, 512 - length)
            assert params.prompt_logprobs is None or len(output.prompt_logprobs) == length
            free = params.temperature == 0 and not params.allowed_token_ids
            error = worst_error(model, output, greedy=free)
            assert error <= TOLERANCE[llm.model_config.dtype], f"seed {seed}, prompt {length}"
