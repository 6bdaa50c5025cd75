"""Whole engines against transformers, across block, chunk and scheduling boundaries."""

import pytest
from vllm import SamplingParams

from tools.oracle import TOLERANCE, check, generate, greedy, worst_error
from tools.tiny import engine, random_prompt, tiny_model

pytestmark = pytest.mark.emulated

# Blocks hold 128 tokens, and a step 192.
BOUNDARIES = (1, 2, 120, 127, 128, 129, 191, 192, 193, 256, 257, 385)
SCHEDULERS = [{}, {"async_scheduling": False, "enforce_eager": True}]


def ids(output):
    return list(output.outputs[0].token_ids)


@pytest.mark.parametrize("options", [*SCHEDULERS, {"dtype": "bfloat16"}, {"dtype": "float16"}])
def test_lengths_around_every_boundary(options):
    prompts = [random_prompt(length) for length in BOUNDARIES]
    params = [greedy(3 + index, prompt_logprobs=1) for index in range(len(prompts))]
    outputs = check(engine(**options), prompts, params)
    assert [len(output.prompt_logprobs) for output in outputs] == list(BOUNDARIES)


def test_short_prompts_leave_nothing_behind():
    check(engine(), [random_prompt(length, seed=1) for length in (1, 1, 2, 3)])
    check(engine(), [random_prompt(200, seed=1)])


@pytest.mark.parametrize("caching", [True, False])
def test_shared_prefix(caching):
    llm = engine(max_num_batched_tokens=64, enable_prefix_caching=caching)
    shared = random_prompt(300, seed=2)
    check(llm, [shared + random_prompt(9)])
    (second,) = check(llm, [shared + random_prompt(20)])
    assert second.num_cached_tokens == (256 if caching else 0)


@pytest.mark.parametrize("options", SCHEDULERS)
def test_preemption_keeps_tokens_and_seeds(options):
    llm = engine(num_gpu_blocks_override=6, max_model_len=384, disable_log_stats=False, **options)
    prompts = [random_prompt(120 + index, seed=3) for index in range(4)]
    check(llm, prompts, greedy(30, prompt_logprobs=1))
    (preempted,) = [m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions"]
    assert preempted > 0

    params = SamplingParams(seed=5, max_tokens=30, ignore_eos=True, frequency_penalty=1.0)
    crowded = generate(llm, prompts, params)
    assert ids(crowded[-1]) == ids(generate(llm, prompts[-1:], params)[0])


@pytest.mark.parametrize("options", SCHEDULERS)
def test_arrivals_and_aborts_in_mid_flight(options):
    llm = engine(**options)
    core, finished = llm.llm_engine, {}
    for step in range(60):
        if step % 2 == 0 and step < 20:
            prompt = {"prompt_token_ids": random_prompt(40 * step + 1, seed=4)}
            core.add_request(f"r{step}", prompt, greedy(12))
        if step in (5, 17):  # one while it decodes, and one in the middle of its prompt
            core.abort_request(["r2" if step == 5 else "r16"])
        if core.has_unfinished_requests():
            finished |= {out.request_id: out for out in core.step() if out.finished}
    assert set(finished) == {f"r{step}" for step in range(0, 20, 2)} - {"r2", "r16"}
    for output in finished.values():
        assert worst_error(tiny_model(), output) <= TOLERANCE[llm.model_config.dtype]


def test_generation_runs_up_to_the_last_position():
    (output,) = check(engine(), [random_prompt(1020)], greedy(50))
    assert (len(ids(output)), output.outputs[0].finish_reason) == (4, "length")


def test_one_prompt_gives_one_text():
    outputs = generate(engine(dtype="bfloat16"), [random_prompt(30)] * 16, greedy(24))
    assert len({tuple(ids(output)) for output in outputs}) == 1
