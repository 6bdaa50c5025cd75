"""Features together. Each engine must be right, and must show that it used just what it claims."""

import itertools
import json

import jsonschema
import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from ascend_ref import ops
from tools import matrix
from tools.adapters import adapted, tiny_adapter
from tools.drafting import acceptance
from tools.oracle import TOLERANCE, generate, greedy, logits, worst_error
from tools.tiny import engine, random_prompt, worker
from tools.tiny_drafters import drafter, target

ITEMS = {"enum": ["north", "south", 10]}
SCHEMA = {"type": "array", "items": ITEMS, "minItems": 5, "maxItems": 6}
CASES = [
    pytest.param(case, id=case.name, marks=[pytest.mark.emulated] * case.emulated)
    for case in matrix.cases()
]


def build(method, on):
    options = {
        "max_model_len": 384,
        "max_num_seqs": 4,
        "disable_log_stats": False,
        "structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True},
        "enable_chunked_prefill": "chunked prefill" in on,
        "max_num_batched_tokens": 160 if "chunked prefill" in on else 1024,
        "enable_prefix_caching": "prefix caching" in on,
        "num_gpu_blocks_override": 6 if "preemption" in on else 32,
        "enforce_eager": "graphs" not in on,
        "async_scheduling": "async scheduling" in on,
    }
    if "W8A8 at load" in on:
        options |= {"quantization": "w8a8_dynamic", "dtype": "float16"}
    if "graphs" in on:
        options["compilation_config"] = {"cudagraph_capture_sizes": [4, 12]}
    if "LoRA" in on:
        options |= {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
    if method:
        own = {"ngram": {"prompt_lookup_max": 2}, "suffix": {}}
        options["speculative_config"] = {
            "method": method,
            "num_speculative_tokens": 2,
            "num_speculative_tokens_per_batch_size": [(1, 4, 2)],  # so that it cannot back off
            **(own[method] if method in own else {"model": drafter(method)}),
        }
    return engine(target(), **options)


def masked_error(model, output):
    """A grammar shifts a row's logprobs, but must keep the gaps between the allowed tokens."""
    (completion,), prompt, errors = output.outputs, output.prompt_token_ids, []
    rows = logits(model, [*prompt, *completion.token_ids])[len(prompt) - 1 : -1]
    for entries, row in zip(completion.logprobs, rows, strict=True):
        shifts = torch.tensor([entry.logprob - row[token] for token, entry in entries.items()])
        shifts = shifts[~shifts.isneginf()]
        errors.append((shifts.max() - shifts.min()) / 2)
    return torch.stack(errors).max().item()


@pytest.mark.parametrize("case", CASES)
def test_together(case, monkeypatch):
    on, used = case.features, set()
    llm = build(case.method, on)
    runner = worker(llm).runner
    prepare, sample = runner.forward.prepare, runner.sample

    def watch_prepare(spans, *args, **options):
        prepared = prepare(spans, *args, **options)
        if prepared.recording and (not case.method or max(len(s.tokens) for s in spans) == 3):
            used.add("graphs")
        return prepared

    def watch_sample(grammar):
        step = sample(grammar)
        used.update(["chunked prefill"] * any(not share.rows for share in step.shares))
        used.update(["structured outputs"] * (grammar is not None))
        return step

    monkeypatch.setattr(runner.forward, "prepare", watch_prepare)
    monkeypatch.setattr(runner, "sample", watch_sample)

    # The prompts share a block, and every answer grows into a third one.
    prompts = [random_prompt(140) + random_prompt(105 + index) for index in range(4)]
    narrow = SamplingParams(seed=0, max_tokens=30, logprobs=2, allowed_token_ids=[40, 41, 42])
    rule = StructuredOutputsParams(json=SCHEMA)
    bound = SamplingParams(seed=1, max_tokens=80, logprobs=2, structured_outputs=rule)
    params = [bound if "structured outputs" in on else narrow, greedy(24), narrow, greedy(24)]
    adapters = [None] * 4
    if "LoRA" in on:
        one, other = (tiny_adapter(target(), seed=seed, r=4 * seed) for seed in (1, 2))
        adapters = [one, other, None, one]
    with acceptance(llm) as counts, ops.count_calls() as calls:
        generate(llm, prompts[3:], greedy(1), lora_request=adapters[3:])
        outputs = generate(llm, prompts, params, lora_request=adapters)

    # Int8 keeps as many bits of a number as bfloat16 does.
    limit = TOLERANCE[torch.bfloat16 if "W8A8 at load" in on else llm.model_config.dtype]
    for output, asked, adapter in zip(outputs, params, adapters, strict=True):
        model = adapted(target(), adapter)
        if asked is bound:
            jsonschema.validate(json.loads(output.outputs[0].text), SCHEMA)
            assert masked_error(model, output) <= limit
        else:
            assert len(output.outputs[0].token_ids) == asked.max_tokens
            assert worst_error(model, output, greedy=asked is not narrow) <= limit

    evidence = {
        "LoRA": worst_error(target(), outputs[1]) > 2 * limit,
        "W8A8 at load": calls["npu_quant_matmul"],
        "prefix caching": any(output.num_cached_tokens for output in outputs),
        "preemption": counts.preempted,
        "async scheduling": isinstance(
            llm.llm_engine.engine_core.engine_core.scheduler, AsyncScheduler
        ),
    }
    assert used | {feature for feature, seen in evidence.items() if seen} == on
    assert (0 < counts.accepted < counts.drafted) == bool(case.method)


def test_the_cases_cover_every_pair():
    cases = matrix.cases()
    for a, b in itertools.combinations(matrix.FEATURES, 2):
        assert len({(a in case.features, b in case.features) for case in cases}) == 4, (a, b)
    for method, feature in itertools.product(matrix.METHODS, matrix.FEATURES):
        assert {feature in case.features for case in cases if case.method == method} == {
            True,
            False,
        }


def test_the_pages_are_current():
    for path, text in matrix.pages().items():
        assert path.read_text(encoding="utf-8") == text, "run python -m tools.matrix"
