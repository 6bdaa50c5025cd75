"""The whole engine against transformers, on drawn models, features and schedules.

Every free block of the cache holds NaN, and so does every padding token, so a stale read shows.
"""

import random
import shutil
import tempfile
from collections import Counter
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from tools import tiny_drafters
from tools.adapters import adapted, tiny_adapter
from tools.oracle import TOLERANCE, worst_error
from tools.tiny import engine, random_prompt, scratch, tiny_model, worker
from tools.tiny_deepseek import V3

KINDS = ["sliding_attention", "full_attention", "sliding_attention"]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MODELS = {
    "llama": {},
    "qwen3": {"head_dim": 128, "num_key_value_heads": 1},
    "mistral": {"sliding_window": 100},
    "gemma3_text": {"sliding_window": 128, "num_hidden_layers": 3, "layer_types": KINDS},
    "qwen3_moe": EXPERTS,
    "deepseek_v3": V3,
}
DENSE = ("llama", "qwen3", "mistral", "gemma3_text")
LIMIT = 512
LENGTHS = (1, 2, 60, 99, 101, 120, 127, 128, 129, 250, 255, 256, 257, 380, 500, LIMIT - 1)


@cache
def poisoned(family):
    """Token 0, which is what padding holds, embeds as NaN and is never the likeliest."""
    folder = tempfile.mkdtemp(dir=scratch())
    clean = tiny_model(family, tie_word_embeddings=False, **MODELS[family])
    shutil.copytree(clean, folder, dirs_exist_ok=True)
    weights = load_file(f"{clean}/model.safetensors")
    weights["model.embed_tokens.weight"][0], weights["lm_head.weight"][0] = torch.nan, 0
    save_file(weights, f"{folder}/model.safetensors")
    return folder


def draw_engine(rng, family):
    """A model, and the options of its engine."""
    model, chunk = poisoned(family), rng.choice((17, 64, 128, 129, 200, LIMIT))
    groups = len(MODELS[family].get("layer_types", [None]))
    graphs = rng.choice(("NONE", "FULL_DECODE_ONLY", "FULL", "PIECEWISE", "FULL_AND_PIECEWISE"))
    sizes = [] if graphs == "NONE" else sorted(rng.sample((1, 2, 3, 4, 8, 16), 3))
    options = {
        "max_model_len": LIMIT,
        "max_num_seqs": rng.choice((2, 5, 8)),
        "max_num_batched_tokens": chunk,
        "block_size": rng.choice((128, 128, 256)),
        "num_gpu_blocks_override": groups * rng.choice((5, 6, 12)) + 1,
        "enable_prefix_caching": rng.random() < 0.7,
        "async_scheduling": rng.random() < 0.6,
        "compilation_config": {"cudagraph_mode": graphs, "cudagraph_capture_sizes": sizes},
    }
    if family in DENSE and rng.random() < 0.4:
        options |= {"enable_lora": True, "max_loras": rng.choice((1, 2)), "max_lora_rank": 8}
    drafters = {
        "ngram": {"prompt_lookup_min": 1, "prompt_lookup_max": 3},
        "suffix": {},
        "draft_model": {"model": poisoned("llama")},
    }
    if family == "llama":
        drafters |= {name: {"model": tiny_drafters.drafter(name)} for name in ("eagle", "eagle3")}
    if rng.random() < 0.6:
        method, count = rng.choice(list(drafters)), rng.choice((1, 3))
        model = tiny_drafters.target() if method.startswith("eagle") else model
        options["max_num_batched_tokens"] = max(chunk, options["max_num_seqs"] * (count + 1))
        options["speculative_config"] = drafters[method] | {
            "method": method,
            "num_speculative_tokens": count,
            "num_speculative_tokens_per_batch_size": [(1, 8, count)],  # so that it cannot back off
        }
    return model, options


def draw_request(rng):
    stem = random_prompt(LIMIT, seed=rng.randrange(3))  # few stems, so that prefixes are shared
    length = rng.choice(LENGTHS)
    prompt = stem[:length] if rng.random() < 0.7 else (stem[:5] * LIMIT)[:length]
    temperature = rng.choice((0, 0, 0.8))
    params = SamplingParams(
        max_tokens=rng.choice((1, 2, 12, 30)),
        temperature=temperature,
        seed=rng.randrange(9),
        logit_bias={0: -100} if temperature else None,
        logprobs=1,
        prompt_logprobs=rng.choice((None, None, None, 0)),
        allowed_token_ids=rng.choice((None, stem[:2])),  # a small alphabet makes drafts land
        ignore_eos=True,
    )
    return prompt, params


def poison_free_blocks(llm, pool):
    free = [b.block_id for b in pool.blocks if b.ref_cnt == 0 and b.block_hash is None]
    for layer in worker(llm).attention:
        layer.keys[[0, *free]] = layer.values[[0, *free]] = torch.nan


def run_schedule(llm, rng, seen):
    core, model = llm.llm_engine, llm.model_config.model
    scheduler = core.engine_core.engine_core.scheduler
    pool, adapters = scheduler.kv_cache_manager.block_pool, [None]
    if core.vllm_config.lora_config:
        adapters += [tiny_adapter(model, seed=seed, r=4 * seed) for seed in (1, 2)]
    assert llm.reset_prefix_cache()
    live, done, arrivals, preempted = {}, [], 0, set()
    while arrivals < 8 or core.has_unfinished_requests():
        poison_free_blocks(llm, pool)
        if arrivals < 8 and rng.random() < 0.5:
            arrivals, name = arrivals + 1, str(rng.getrandbits(64))
            prompt, params = draw_request(rng)
            live[name] = params, rng.choice(adapters)
            core.add_request(name, {"prompt_token_ids": prompt}, params, lora_request=live[name][1])
        if live and rng.random() < 0.01:
            live.pop(aborted := rng.choice(list(live)))
            core.abort_request([aborted])
            seen["aborts"] += 1
        if core.has_unfinished_requests():
            done += [(out, *live.pop(out.request_id)) for out in core.step() if out.finished]
        preempted |= {name for name, r in scheduler.requests.items() if r.num_preemptions}
    assert not live
    assert pool.get_num_free_blocks() == len(pool.blocks) - 1
    seen["preemptions"] += len(preempted)

    for output, params, adapter in done:
        length = len(output.prompt_token_ids)
        assert len(output.outputs[0].token_ids) == min(params.max_tokens, LIMIT - length)
        assert params.prompt_logprobs is None or len(output.prompt_logprobs) == length
        free = params.temperature == 0 and not params.allowed_token_ids
        error = worst_error(adapted(model, adapter), output, greedy=free)
        assert error <= TOLERANCE[llm.model_config.dtype], f"a prompt of {length} tokens"
        seen["tokens"] += len(output.outputs[0].token_ids)
        seen["prefix hits"] += bool(output.num_cached_tokens)


def search(seed, schedules):
    rng, seen = random.Random(seed), Counter()
    model, options = draw_engine(rng, list(MODELS)[seed % len(MODELS)])
    print(options)
    llm = engine(model, **options)
    for _ in range(schedules):
        run_schedule(llm, rng, seen)
    print(dict(seen))
    assert seen["tokens"]


@pytest.mark.parametrize("seed", range(2 * len(MODELS)))
def test_a_few_schedules(seed):
    search(seed, 3)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(100, 300))
def test_two_thousand_schedules(seed):
    search(seed, 10)
