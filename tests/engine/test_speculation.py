"""Speculation changes no output, its drafts are the drafter's true ones, and it backs off."""

import itertools
import json
import random
import re
from collections import Counter

import httpx
import pytest
import torch
from scipy.stats import chisquare
from vllm import EngineArgs, SamplingParams
from vllm.exceptions import VLLMValidationError

from ascend_ref import ops
from ascend_ref.runner import step
from tools.drafting import acceptance, proposals
from tools.oracle import TOLERANCE, check, generate, greedy, logits
from tools.pictures import tiny_vision_model
from tools.ranks import Ranks
from tools.server import serve
from tools.tiny import ENGINE, engine, random_prompt, tiny_model, worker
from tools.tiny_drafters import drafter, regret, target

emulated = pytest.mark.emulated
SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
SYNC_EAGER = {"async_scheduling": False, "enforce_eager": True}
FEW = [40, 41, 42, 43]  # text made of these repeats itself, so that some lookups hit


def speculating(checkpoint, method, options=None, **speculative):
    config = {"method": method, "num_speculative_tokens": 5, **speculative}
    return engine(checkpoint, speculative_config=config, disable_log_stats=False, **options or {})


def always(count):
    """A schedule for batches of up to four, and none beyond. It switches the back-off off."""
    schedule = [(1, 4, count), (5, 8, 0)]
    return {"num_speculative_tokens": count, "num_speculative_tokens_per_batch_size": schedule}


def lookup(method):
    if method == "suffix":
        return speculating(tiny_model(), method, SYNC_EAGER)
    return speculating(tiny_model(), method, prompt_lookup_min=1, prompt_lookup_max=3, **always(5))


def modelled(method):
    crowded = {"num_gpu_blocks_override": 6, "max_model_len": 384, "max_num_batched_tokens": 100}
    options = crowded | (SYNC_EAGER if method == "eagle" else {})
    return speculating(target(), method, options, model=drafter(method), **always(3))


def speculating_config(**speculative):
    arguments = EngineArgs(model=target(), speculative_config=speculative, **ENGINE)
    return arguments.create_engine_config()


def ids(output):
    return list(output.outputs[0].token_ids)


@emulated
@pytest.mark.parametrize("method", ["ngram", "suffix"])
def test_greedy_tokens_and_logprobs(method):
    llm, prompt = lookup(method), random_prompt(129)
    with acceptance(llm) as counts:
        check(llm, [prompt, random_prompt(250), random_prompt(1012)], greedy(20, prompt_logprobs=1))
        check(llm, [prompt], greedy(64))  # all but one token of it is cached
    assert 0 < counts.accepted < counts.drafted


@pytest.mark.parametrize("method", ["ngram", "suffix"])
@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.9},
        {"temperature": 0, "frequency_penalty": 0.05, "repetition_penalty": 1.2},
        {"temperature": 0.5, "min_tokens": 31, "stop_token_ids": [42]},
        {"temperature": 0.5, "bad_words": ["GH", "HHI"], "presence_penalty": 0.5},
        {"stop": ["GHG", "JJI"]},
    ],
)
def test_a_seed_gives_the_plain_engines_text(method, options):
    params = SamplingParams(seed=2, max_tokens=70, allowed_token_ids=FEW, logprobs=3, **options)
    llm, prompts = lookup(method), [FEW * 3]
    (plain,) = generate(engine(), prompts, params)[0].outputs
    with acceptance(llm) as counts:
        for _ in range(3):  # suffix comes to know the answer, and runs past each stop
            (fast,) = generate(llm, prompts, params)[0].outputs
            assert (fast.text, fast.finish_reason) == (plain.text, plain.finish_reason)
            assert fast.token_ids == plain.token_ids
            for ours, theirs in zip(fast.logprobs, plain.logprobs, strict=True):
                expected = {token: entry.logprob for token, entry in theirs.items()}
                found = {token: entry.logprob for token, entry in ours.items()}
                assert found == pytest.approx(expected, abs=TOLERANCE[torch.float32])
    assert counts.accepted > 0


def next_distribution(prompt, output):
    """Transformers' logits, then a frequency penalty of 0.4, then top-p 0.9."""
    row = logits(tiny_model(), [*prompt, *output])[-1, FEW]
    row -= 0.4 * torch.tensor([output.count(token) for token in FEW])
    shares = row.double().softmax(0)
    shares[torch.stack([shares[shares > share].sum() for share in shares]) >= 0.9] = 0
    return dict(zip(FEW, (shares / shares.sum()).tolist(), strict=True))


@pytest.mark.parametrize("biased", [False, True])
def test_samples_follow_the_target(biased, monkeypatch):
    honest, coin = step.accept, random.Random(0)

    def lenient(share, samples):
        if share.rows > 1 and coin.random() < 0.25:
            samples[0] = share.request.tokens[share.end - share.rows + 1]
        return honest(share, samples)

    if biased:
        monkeypatch.setattr(step, "accept", lenient)
    llm, prompt, draws = lookup("ngram"), FEW * 2, 600
    rules = {"top_p": 0.9, "frequency_penalty": 0.4, "allowed_token_ids": FEW, "max_tokens": 3}
    seen = Counter()
    with acceptance(llm) as counts:
        for seed in range(0, draws, 4):
            (output,) = generate(llm, [prompt], SamplingParams(seed=seed, n=4, **rules))
            seen.update(tuple(completion.token_ids) for completion in output.outputs)
    assert counts.drafted == draws and 0 < counts.accepted < draws

    expected = {(): float(draws)}
    for _ in range(3):
        expected = {
            (*output, token): count * share
            for output, count in expected.items()
            for token, share in next_distribution(prompt, output).items()
            if share
        }
    common = [output for output, count in expected.items() if count >= 5]
    observed, wanted = ([table[output] for output in common] for table in (seen, expected))
    fit = chisquare([*observed, draws - sum(observed)], [*wanted, draws - sum(wanted)]).pvalue
    assert fit < 1e-4 if biased else fit > 0.01 and set(seen) <= set(expected)


@pytest.mark.parametrize(
    "method",
    [pytest.param("draft_model", marks=emulated), "eagle", pytest.param("eagle3", marks=emulated)],
)
def test_drafts_are_the_reference_drafters(method):
    llm, shared = modelled(method), random_prompt(128, seed=1)
    with acceptance(llm) as counts, proposals(llm) as made:
        generate(llm, [shared + random_prompt(135)], greedy(1))  # cached by one who never drafted
        prompts = [shared + random_prompt(135)[:length] for length in (135, 1, 120)]
        hits = [output.num_cached_tokens for output in check(llm, prompts, greedy(12))]
        check(llm, [random_prompt(length, seed=2) for length in (120, 119, 1, 118)], greedy(24))
        (longest,) = check(llm, [random_prompt(377)], greedy(50))  # in blocks that others had
    assert hits[0] == 256 and min(hits) >= 128 and counts.preempted
    assert (len(ids(longest)), longest.outputs[0].finish_reason) == (7, "length")
    assert 0.3 < counts.by_position[0] / counts.drafted_by_position[0] < 1
    assert all(a >= b for a, b in itertools.pairwise(counts.by_position))
    assert max(regret(method, *proposal) for proposal in made) <= TOLERANCE[llm.model_config.dtype]


@emulated
def test_verifying_and_drafting_are_graphed():
    llm = modelled("eagle3")
    with ops.count_calls() as calls, acceptance(llm) as counts:
        generate(llm, [random_prompt(100)], greedy(12))
    assert counts.drafted > 6
    assert calls["npu_swiglu"] == 4 + 1  # the prompt, in the target's layers and in the head


def test_lookup_with_several_groups_of_layers():
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 100}
    kinds["tie_word_embeddings"] = False  # or it would repeat one token, and every draft be right
    options = {"prompt_lookup_min": 1, "prompt_lookup_max": 3, **always(5)}
    llm = speculating(tiny_model("gemma3_text", **kinds), "ngram", SYNC_EAGER, **options)
    assert len(worker(llm).runner.forward.groups) == 2
    with acceptance(llm) as counts:  # drafts cross the end of a block, as the window frees one
        check(llm, [random_prompt(length) for length in (220, 250, 378)], greedy(20))
    assert 0 < counts.accepted < counts.drafted


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["suffix", "draft_model", "eagle", "eagle3"])
def test_two_ranks_draft_as_one_does(method):
    """With the back-off on, so that its decisions must agree too."""
    config = {"method": method, "num_speculative_tokens": 3}
    config |= {} if method == "suffix" else {"model": drafter(method)}
    options = {"speculative_config": config, "disable_log_stats": False, "max_num_seqs": 2}
    prompts, params = [random_prompt(200), random_prompt(3)], greedy(40)

    def fates(llm):
        with acceptance(llm) as counts:
            for _ in range(2):
                check(llm, prompts, params)
        return counts.accepted, counts.drafted

    with Ranks(target(), tensor_parallel_size=2, **options) as llm:
        accepted, drafted = llm.call(fates)
    assert 0 < accepted <= drafted and (accepted, drafted) == fates(engine(target(), **options))


@pytest.mark.thorough
def test_lookup_on_replicas_that_share_experts():
    model = tiny_model("mixtral", num_local_experts=4)
    config = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3, **always(3)}
    options = {"speculative_config": config, "max_num_seqs": 2, "data_parallel_size": 2}
    with Ranks(model, **options) as llm:
        check(llm, [FEW * 9, random_prompt(200), random_prompt(3)], greedy(20))


@pytest.mark.thorough
def test_a_model_drafter_with_window_and_full_layers():
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 100}
    model = tiny_model("gemma3_text", tie_word_embeddings=False, **kinds)
    llm = speculating(model, "draft_model", SYNC_EAGER, model=model, **always(3))
    with acceptance(llm) as counts:
        check(llm, [random_prompt(378)], greedy(13))
    assert counts.accepted == counts.drafted > 0  # it drafts for itself


def test_a_model_drafter_is_refused_with_images():
    model = tiny_vision_model("qwen2_vl")
    config = {"method": "draft_model", "model": model, "num_speculative_tokens": 2}
    arguments = EngineArgs(model=model, speculative_config=config, **ENGINE)
    with pytest.raises(ValueError, match="cannot see images"):
        arguments.create_engine_config()


def test_a_schedule_by_batch_size_is_followed():
    llm, params = lookup("ngram"), SamplingParams(seed=0, max_tokens=9, allowed_token_ids=FEW)
    for batch in (4, 5):
        with acceptance(llm) as counts:
            generate(llm, [FEW] * batch, params)
        assert bool(counts.drafted) == (batch == 4)


def test_lookup_backs_off_and_returns(monkeypatch):
    llm = lookup("suffix")
    # On the widest CPUs a row is so cheap that drafts pay even when one in twelve is right.
    monkeypatch.setattr(worker(llm).hardware, "row_cost", 0.2)
    noise = SamplingParams(
        seed=7, temperature=2, max_tokens=300, allowed_token_ids=list(range(50, 62))
    )
    with acceptance(llm) as first, proposals(llm) as made:
        generate(llm, [random_prompt(4)], noise)
    assert sum(bool(guess) for _, guess in made) > 100 and first.drafted < 50
    with acceptance(llm) as again:  # another request, drafted from the memory of the first
        generate(llm, [random_prompt(4)], noise)
    assert again.accepted > 220


def test_a_useless_model_is_left_to_rest():
    windowed = tiny_model("mistral", sliding_window=100)
    useless = tiny_model(seed=1, num_hidden_layers=1, intermediate_size=64, num_attention_heads=2)
    llm = speculating(windowed, "draft_model", model=useless, enforce_eager=True)
    with acceptance(llm) as counts, ops.count_calls() as calls:
        check(llm, [random_prompt(300)], greedy(200, logprobs=0))
    assert 3 <= counts.drafted <= 20
    assert calls["npu_swiglu"] <= 30  # only the drafter decodes eagerly


def test_the_real_pair():
    options = {"dtype": "bfloat16", "max_num_seqs": 1, "kv_cache_memory_bytes": 128 << 20}
    llm = speculating(LARGE, "draft_model", options | SYNC_EAGER, model=SMALL, **always(2))
    prompt = llm.get_tokenizer().encode("The first five planets, counting from the sun, are")
    with acceptance(llm) as counts:
        check(llm, [prompt], greedy(24, logprobs=0))
    assert 0.4 < counts.accepted / counts.drafted <= 1


def test_a_salted_request_is_refused_while_answers_are_shared():
    llm = engine(speculative_config={"method": "suffix"}, enforce_eager=True, max_num_seqs=1)
    with pytest.raises(VLLMValidationError, match="suffix_decoding_max_cached_requests"):
        llm.generate({"prompt_token_ids": [2, 3], "cache_salt": "tenant"})


@pytest.mark.thorough
def test_copying_through_the_server():
    text = "Our bakery opens at six, sells rye until noon, and gives what is left to the school."
    options = json.dumps({"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 2})
    flags = ["--speculative-config", options, "--max-num-seqs", "1", "--max-model-len", "256"]
    with serve(SMALL, *flags) as client:
        prompt = f"Copy this paragraph.\nParagraph: {text}\nCopy: Our bakery"
        chunks = client.completions.create(
            model="model", prompt=prompt, temperature=0, max_tokens=40, stop="school", stream=True
        )
        answer = "".join(chunk.choices[0].text for chunk in chunks)
        metrics = httpx.get(str(client.base_url.join("/metrics")), trust_env=False).text
    assert f"Our bakery{answer}school." == text
    counts = re.findall(
        r"^vllm:spec_decode_num_accepted_tokens_per_pos_total\S+ (\S+)", metrics, re.M
    )
    assert len(counts) == 4 and all(1 <= float(count) <= 10 for count in counts)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"method": "ngram_gpu"}, "'ngram_gpu' is not built"),
        ({"rejection_sample_method": "block"}, "rejection_sample_method"),
        ({"draft_sample_method": "probabilistic"}, "draft_sample_method"),
        ({"suffix_decoding_corpus_tokens": 9}, "suffix_decoding_corpus_tokens"),
        ({"method": "suffix", "suffix_decoding_min_token_prob": 0.5}, "min_token_prob"),
        ({"method": "suffix", "prompt_lookup_max": 3}, "prompt_lookup_max"),
        ({"method": "eagle", "kv_cache_dtype": "fp8"}, "kv_cache_dtype"),
        ({"method": "eagle3", "use_local_argmax_reduction": True}, "use_local_argmax_reduction"),
    ],
)
def test_refusals(options, named):
    options = {"method": "ngram", "num_speculative_tokens": 2, **options}
    if options["method"].startswith("eagle"):
        options["model"] = drafter(options["method"])
    with pytest.raises(ValueError, match=f"(?s)cannot honour.*{named}"):
        speculating_config(**options)
