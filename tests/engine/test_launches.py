"""What one step asks of a card, counted where the real torch_npu calls into CANN."""

from itertools import cycle

import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from ascend_ref import emulator
from tools.adapters import tiny_adapter
from tools.drafting import acceptance
from tools.tiny import engine, random_prompt, tiny_model

pytestmark = pytest.mark.emulator_only

EVERYTHING = {
    "temperature": 0.7,
    "top_k": 9,
    "top_p": 0.9,
    "min_p": 0.01,
    "seed": 1,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "logit_bias": {3: 1.0},
    "allowed_token_ids": list(range(200)),
    "bad_words": ["xy"],
    "min_tokens": 500,
    "stop_token_ids": [4],
    "logprobs": 2,
}


def decode_step(llm, batch, adapters=(None,), later=0, **options):
    """The counts of one step in the middle of a generation."""
    core, names = llm.llm_engine, [f"r{index}" for index in range(batch)]
    for name, adapter in zip(names, cycle(adapters)):
        params = SamplingParams(max_tokens=500, ignore_eos=True, **{"temperature": 0, **options})
        core.add_request(name, {"prompt_token_ids": random_prompt(3)}, params, lora_request=adapter)
    while len(core.step()) < batch:  # a grammar is compiled in the background
        assert core.has_unfinished_requests()
    for _ in range(later):
        core.step()
    with emulator.count() as counts:
        core.step()
    core.abort_request(names)
    return counts


@pytest.mark.parametrize("batch", [1, 7])
def test_an_eager_layer_is_eleven_launches(batch):
    shallow, deep = (
        decode_step(engine(tiny_model(num_hidden_layers=layers), enforce_eager=True), batch)
        for layers in (2, 3)
    )
    assert 0 < deep.launches - shallow.launches <= 11


@pytest.mark.parametrize("batch", [1, 7])
def test_a_replayed_greedy_step(batch):
    counts = decode_step(engine(), batch)
    assert (counts.updates, counts.replays, counts.uploads, counts.waits) == (2, 1, 1, 1)
    assert counts.launches <= 6


def test_sampling_options_add_no_upload_and_no_wait():
    one, many = (decode_step(engine(), batch, **EVERYTHING) for batch in (2, 7))
    assert (many.uploads, many.waits) == (1, 1)
    assert many.launches == one.launches


def test_a_grammar_adds_one_upload_at_any_batch_size():
    rule = {"regex": "[a-z]{900}"}
    one, many = (
        decode_step(engine(), batch, structured_outputs=StructuredOutputsParams(**rule))
        for batch in (2, 7)
    )
    assert (many.uploads, many.waits, many.launches) == (2, 1, one.launches)


def test_adapters_add_nothing_for_more_requests():
    llm = engine(enable_lora=True, max_loras=2, max_lora_rank=8)
    adapters = [tiny_adapter(tiny_model(), seed=seed) for seed in (1, 2)]
    one, many = (decode_step(llm, batch, adapters) for batch in (2, 7))
    assert (many.replays, many.uploads, many.waits, many.launches) == (1, 1, 1, one.launches)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_drafts_add_nothing_for_more_requests(method):
    """The text repeats one token and the number of drafts is fixed, so every step has some."""
    own = {"model": tiny_model()} if method == "draft_model" else {"prompt_lookup_min": 1}
    drafting = {"method": method, "num_speculative_tokens": 2, **own}
    drafting["num_speculative_tokens_per_batch_size"] = [(1, 64, 2)]
    llm = engine(speculative_config=drafting, disable_log_stats=False)
    with acceptance(llm) as drafts:
        one, many = (decode_step(llm, batch, later=8, allowed_token_ids=[50]) for batch in (2, 7))
    assert drafts.drafted > 7 * 8
    assert (many.uploads, many.waits, many.launches) == (one.uploads, one.waits, one.launches)


def test_a_step_is_launched_before_the_last_one_is_waited_for():
    kinds = [event.kind for event in decode_step(engine(), 2, **EVERYTHING).events]
    assert kinds.index("upload") < kinds.index("replay") < kinds.index("download")
    assert kinds[-1] == "wait"
