"""The sampler through `LLM`, against transformers' logits and a one-request-at-a-time formula."""

import math
import random
from collections import Counter

import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from ascend_ref.sampling.logprobs import PROMPT_ROWS
from tools.oracle import TOLERANCE, check, generate, greedy, logits
from tools.tiny import ENGINE, VOCAB, engine, random_prompt, tiny_model, tokenizer, worker

emulated = pytest.mark.emulated


def shaped(row, prompt, output, params):
    """What vLLM documents each option to do, written for one row."""
    row = row.clone()
    for token, amount in (params.logit_bias or {}).items():
        row[token] += amount
    for token in {*prompt, *output}:
        row[token] *= params.repetition_penalty ** (-1 if row[token] > 0 else 1)
    for token, count in Counter(output).items():
        row[token] -= params.frequency_penalty * count + params.presence_penalty
    if params.allowed_token_ids:
        row[[token for token in range(VOCAB) if token not in params.allowed_token_ids]] = -math.inf
    if len(output) < params.min_tokens:
        row[[1, *params.stop_token_ids]] = -math.inf
    if params.temperature == 0:
        return row
    row = (row / params.temperature)[None]
    row = MinPLogitsWarper(params.min_p)(None, row) if params.min_p else row
    row = TopKLogitsWarper(params.top_k)(None, row) if params.top_k > 0 else row
    return (TopPLogitsWarper(params.top_p)(None, row) if params.top_p < 1 else row)[0]


RULES = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.7},
    {"temperature": 0.7, "frequency_penalty": -1.5, "presence_penalty": 0.4},
    {"presence_penalty": -2.0, "repetition_penalty": 0.6, "logit_bias": {7: 3.0, 9: -100.0}},
    {"allowed_token_ids": [5, 6, 6, 250], "frequency_penalty": 0.5},
    {"min_tokens": 6, "stop_token_ids": [8], "logit_bias": {8: 50.0}, "ignore_eos": False},
]
FILTERS = [{"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.3}, {"top_k": 40, "top_p": 0.8}]


def assert_processed(llm, cases, mode):
    params = [
        SamplingParams(max_tokens=10, logprobs=-1, seed=seed, **{"ignore_eos": True, **case})
        for seed, case in enumerate(cases)
    ]
    prompts = [random_prompt(3 + 40 * index) for index in range(len(cases))]
    limit = 2 * TOLERANCE[llm.model_config.dtype]  # a penalty or temperature scales the error
    for prompt, param, output in zip(prompts, params, generate(llm, prompts, params), strict=True):
        tokens = list(output.outputs[0].token_ids)
        rows = logits(tiny_model(), prompt + tokens)[len(prompt) - 1 :]
        for index, entries in enumerate(output.outputs[0].logprobs):
            want = shaped(rows[index], prompt, tokens[:index], param)
            want = want.log_softmax(0) if mode == "processed_logprobs" else want
            got = torch.tensor([entries[token].logprob for token in range(VOCAB)])
            torch.testing.assert_close(got, want, atol=limit, rtol=0)
            assert got[tokens[index]] > -math.inf
            assert param.temperature > 0 or got[tokens[index]] == got.max()


@emulated
@pytest.mark.parametrize("mode", ["processed_logits", "processed_logprobs"])
def test_rules_in_one_mixed_batch(mode):
    options = {"async_scheduling": mode == "processed_logits"}
    assert_processed(engine(logprobs_mode=mode, max_logprobs=-1, **options), RULES, mode)


@pytest.mark.parametrize("cases", [FILTERS + RULES[:2], [FILTERS[0], FILTERS[3]], FILTERS[1:2]])
def test_filters(cases):
    llm = engine(logprobs_mode="processed_logits", max_logprobs=-1, async_scheduling=True)
    assert_processed(llm, cases, "processed_logits")


def test_raw_logits_for_prompt_and_output():
    prompt = random_prompt(200)
    params = SamplingParams(max_tokens=2, logprobs=2, prompt_logprobs=2, temperature=0.5, top_k=3)
    (output,) = generate(engine(logprobs_mode="raw_logits"), [prompt], params)
    rows = logits(tiny_model(), prompt + list(output.outputs[0].token_ids))
    for entries, row in zip(output.prompt_logprobs[1:] + output.outputs[0].logprobs, rows):  # noqa: B905
        for token, entry in entries.items():
            assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
            assert entry.rank == (row >= row[token]).sum()


@emulated
def test_raw_logprobs_ignore_the_rules_and_name_tokens():
    named = greedy(logprobs=None, logprob_token_ids=[17, 4, 299])
    late = greedy(prompt_logprobs=2, prompt_logprob_start=195)
    prompts = [random_prompt(9), random_prompt(12), random_prompt(210)]
    outputs = check(engine(), prompts, [named, greedy(logprobs=5), late])
    assert all({17, 4, 299} <= set(entries) for entries in outputs[0].outputs[0].logprobs)
    assert all(len(entries) == 5 for entries in outputs[1].outputs[0].logprobs)
    assert sum(bool(entries) for entries in outputs[2].prompt_logprobs) == 210 - 1 - 195


@emulated
@pytest.mark.parametrize("case", [{"temperature": 0.8}, {"top_k": 6, "temperature": 1.5}])
def test_samples_follow_the_distribution(case):
    prompt, count = random_prompt(2), 400
    params = SamplingParams(n=count, max_tokens=1, seed=11, **case)
    (output,) = generate(engine(), [prompt], params)
    expected = shaped(logits(tiny_model(), prompt)[-1], prompt, [], params).double().softmax(0)
    drawn = torch.tensor([completion.token_ids[0] for completion in output.outputs])
    assert (expected[drawn] > 0).all()
    order = expected.argsort(descending=True)  # pool tokens into five bins of similar mass
    bins = torch.empty(VOCAB, dtype=torch.long)
    bins[order] = (5 * (expected[order].cumsum(0) - expected[order])).long().clamp(max=4)
    mass = torch.bincount(bins, weights=expected, minlength=5)
    seen = torch.bincount(bins[drawn], minlength=5)
    assert stats.chisquare(seen[mass > 0], count * mass[mass > 0]).pvalue > 0.001


@emulated
def test_a_seed_fixes_the_output_whatever_the_batch():
    def texts(seeds):
        params = [SamplingParams(seed=seed, max_tokens=12, ignore_eos=True) for seed in seeds]
        outputs = generate(engine(), [random_prompt(6)] * len(seeds), params)
        return [tuple(output.outputs[0].token_ids) for output in outputs]

    crowd = texts([None, -7, None, 2**63 - 1, 0])
    assert len(set(crowd)) == 5
    assert texts([-7]) + texts([2**63 - 1]) == [crowd[1], crowd[3]]


@emulated
@pytest.mark.parametrize("word", ["x", "xy", "xyx", "yyyx"])
def test_bad_words(word):
    llm = engine()
    letters = llm.get_tokenizer().convert_tokens_to_ids(["x", "y"])
    common = {"allowed_token_ids": letters, "max_tokens": 60, "temperature": 2.0, "n": 3, "seed": 1}
    params = [SamplingParams(**common), SamplingParams(bad_words=[word], **common)]
    free, bound = generate(llm, [random_prompt(5)] * 2, params)
    assert any(word in completion.text for completion in free.outputs)
    assert all(word not in completion.text for completion in bound.outputs)
    assert any(word[:-1] in completion.text for completion in bound.outputs)


@emulated
@pytest.mark.parametrize(
    "case",
    [
        {"temperature": 1e-9},
        {"temperature": 0.01, "logit_bias": {3: 1e39, 4: -math.inf, 5: math.inf}},
        {"top_k": 10**6, "top_p": 1e-300},
        {"repetition_penalty": 1e-300, "temperature": 0.01},
        {"repetition_penalty": 1e300, "min_p": 1.0},
        {"allowed_token_ids": [3], "logit_bias": {3: -math.inf}},
        {"allowed_token_ids": [3], "stop_token_ids": [3], "min_tokens": 2},
        {"allowed_token_ids": [2], "bad_words": ["!!"]},
        {"logit_bias": dict.fromkeys(range(VOCAB), -math.inf), "repetition_penalty": 1e300},
        {"logit_bias": dict.fromkeys(range(VOCAB), math.inf), "temperature": 0.01, "top_p": 0.5},
    ],
)
def test_extreme_options_give_tokens(case):
    llm = engine(logprobs_mode="processed_logprobs", max_logprobs=-1, async_scheduling=False)
    params = SamplingParams(max_tokens=4, logprobs=2, ignore_eos=True, **case)
    (completion,) = generate(llm, [random_prompt(7)], params)[0].outputs
    assert set(completion.token_ids) <= set(case.get("allowed_token_ids", range(VOCAB)))
    assert -math.inf < completion.cumulative_logprob <= 0  # which NaN is not


@emulated
def test_a_ban_that_would_leave_nothing_gives_way():
    def text(**options):
        grammar = StructuredOutputsParams(regex="(ab|xy)z")
        params = SamplingParams(structured_outputs=grammar, seed=0, n=4, **options)
        return {each.text for each in generate(engine(), [random_prompt(3)], params)[0].outputs}

    x = tokenizer().convert_tokens_to_ids("x")
    assert text(allowed_token_ids=[x]) == text(bad_words=["a", "z"], min_tokens=9) == {"xyz"}


def test_random_mixtures_of_extremes():
    llm = engine(logprobs_mode="processed_logprobs", max_logprobs=-1, async_scheduling=False)
    choices = {
        "temperature": [0, 1e-30, 1e-5, 2],
        "top_k": [0, 1, VOCAB - 1, 2**40],
        "top_p": [1, 1e-300, 1 - 1e-16],
        "min_p": [0, 1e-300, 1],
        "repetition_penalty": [1, 1e-300, 1e300],
        "frequency_penalty": [0, -2, 2],
        "logit_bias": [None, {2: math.inf, 3: math.inf}, {2: -1e308, 3: -math.inf}],
        "allowed_token_ids": [None, [2], [2, 3, 3]],
        "bad_words": [None, ["!!", '!"', '"!', '""']],
        "seed": [0, -1, 2**63 - 1],
        "min_tokens": [0, 4],
    }
    rng = random.Random(0)
    cases = [{name: rng.choice(values) for name, values in choices.items()} for _ in range(200)]
    params = [SamplingParams(max_tokens=4, logprobs=2, **case) for case in cases]
    for case, output in zip(cases, generate(llm, [[2, 3, 4]] * 200, params), strict=True):
        (completion,) = output.outputs
        assert set(completion.token_ids) <= set(case["allowed_token_ids"] or range(VOCAB)), case
        assert -math.inf < completion.cumulative_logprob <= 0, case


def test_a_prompt_is_scored_in_pieces(monkeypatch):
    model, heights = worker(engine()).get_model(), []
    compute = model.compute_logits
    monkeypatch.setattr(model, "compute_logits", lambda x: heights.append(len(x)) or compute(x))
    check(engine(), [random_prompt(600)], greedy(1, prompt_logprobs=2))
    assert sum(heights) == 600 and max(heights) <= PROMPT_ROWS < ENGINE["max_num_batched_tokens"]


def test_top_k_beyond_the_operators_limit():
    model = tiny_model(vocab_size=2100)
    llm = engine(model, logprobs_mode="processed_logits", max_logprobs=-1, enforce_eager=True)
    params = SamplingParams(top_k=1500, logprobs=-1, max_tokens=1, detokenize=False)
    (entries,) = generate(llm, [random_prompt(4)], params)[0].outputs[0].logprobs
    kept = {token for token, entry in entries.items() if entry.logprob > -math.inf}
    assert kept == set(logits(model, random_prompt(4))[-1].topk(1500).indices.tolist())


def test_penalties_over_many_short_and_a_few_long_prompts():
    prompts = [random_prompt(2 + index % 5, index) for index in range(200)]
    prompts[50::60] = [random_prompt(1000, seed) for seed in range(3)]
    params = SamplingParams(max_tokens=3, repetition_penalty=1e6, temperature=0, ignore_eos=True)
    for prompt, output in zip(prompts, generate(engine(), prompts, params), strict=True):
        tokens = output.outputs[0].token_ids
        assert len(prompt) == 1000 or len({*prompt, *tokens}) == len(set(prompt)) + 3


def test_beam_search_matches_an_exhaustive_beam():
    prompt, beams = random_prompt(6), [(0.0, [])]
    for _ in range(4):
        grown = []
        for total, tokens in beams:
            row = logits(tiny_model(), prompt + tokens)[-1].log_softmax(0)
            grown += [(total + row[token].item(), [*tokens, token]) for token in range(VOCAB)]
        beams = sorted(grown, reverse=True)[:3]
    params = BeamSearchParams(beam_width=3, max_tokens=4, ignore_eos=True)
    (found,) = engine().beam_search([{"prompt_token_ids": prompt}], params)
    assert [sequence.tokens[6:] for sequence in found.sequences] == [beam[1] for beam in beams]


class Echo(LogitsProcessor):
    """Forces the token from `lag` positions ago, so it needs the history on the device."""

    def __init__(self, vllm_config, req_states):
        self.state, self.lags = req_states, {}

    def add_request(self, req_idx, sampling_params):
        self.lags[req_idx] = (sampling_params.extra_args or {}).get("lag")
        return self.lags[req_idx] is not None

    def apply(self, logits, ctx):
        for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
            if lag := self.lags[slot]:
                length = int(self.state.total_len.gpu[slot])
                assert length == int(ctx.pos[row]) + 1
                logits[row, int(self.state.all_token_ids.gpu[slot, length - lag])] = 1e4
        return logits


@emulated
def test_custom_logits_processor():
    lags = [3, None, 1, 5] * 3  # more requests than slots
    prompts = [random_prompt(5 + 30 * index) for index in range(len(lags))]
    params = [greedy(8, extra_args={"lag": lag} if lag else None) for lag in lags]
    outputs = generate(engine(logits_processors=[Echo]), prompts, params)
    plain = generate(engine(), prompts, greedy(8))
    for lag, prompt, output, free in zip(lags, prompts, outputs, plain, strict=True):
        expected = (prompt[-lag:] * 8)[:8] if lag else list(free.outputs[0].token_ids)
        assert list(output.outputs[0].token_ids) == expected


@pytest.mark.parametrize(
    "case",
    [
        {"prompt_logprob_token_ids": [[1], [2]]},
        {"thinking_token_budget": 4},
        {"trace_decode_token_ids": [3]},
        {"routed_experts_prompt_start": 1},
        {"watermarking": True},
        {"logit_bias": {3: math.nan}},
        {"bad_words": ["!", '"'], "allowed_token_ids": [2, 3]},
    ],
)
def test_a_refused_request_leaves_the_engine_alive(case):
    with pytest.raises(VLLMValidationError, match=next(iter(case))):
        generate(engine(), [random_prompt(3)], SamplingParams(**case))
    check(engine(), [random_prompt(3)])


def test_every_field_of_sampling_params_is_accounted_for():
    """A new vLLM field fails here until it is implemented or refused."""
    ours = """temperature top_p top_k min_p seed presence_penalty frequency_penalty
        repetition_penalty min_tokens logit_bias allowed_token_ids bad_words logprobs
        logprob_token_ids prompt_logprobs prompt_logprob_start structured_outputs extra_args"""
    engines = """n stop stop_token_ids ignore_eos max_tokens flat_logprobs detokenize
        skip_special_tokens spaces_between_special_tokens include_stop_str_in_output output_kind
        stream_interval skip_clone output_text_buffer_length skip_reading_prefix_cache
        repetition_detection"""
    refused = """prompt_logprob_token_ids thinking_token_budget trace_decode_token_ids
        routed_experts_prompt_start watermarking"""
    fields = {name for name in SamplingParams.__struct_fields__ if not name.startswith("_")}
    assert fields <= set(f"{ours} {engines} {refused}".split())
