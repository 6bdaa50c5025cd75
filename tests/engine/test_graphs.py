"""Every graph mode agrees with transformers, pads safely, and stays inside its budget."""

import pytest
import torch
from vllm.config import CUDAGraphMode

from ascend_ref import ops
from ascend_ref.runner.graphs import GRAPH_BUDGET, GraphPlan
from tools.oracle import check, generate, greedy
from tools.tiny import engine, random_prompt, worker

pytestmark = pytest.mark.emulated

MODES = ["FULL_DECODE_ONLY", "PIECEWISE", "FULL_AND_PIECEWISE", "FULL"]


def graphed(mode):
    sizes = [4, 8] if mode == "FULL_DECODE_ONLY" else [4, 8, 48]
    config = {"cudagraph_mode": mode, "cudagraph_capture_sizes": sizes}
    return engine(compilation_config=config, max_num_batched_tokens=48)


@pytest.mark.parametrize("mode", MODES)
def test_padded_batches_and_a_chunked_prompt_among_decodes(mode):
    llm = graphed(mode)
    first, again = (check(llm, [random_prompt(20)])[0].outputs[0] for _ in range(2))
    assert first.token_ids == again.token_ids
    for count in (3, 5):
        check(llm, [random_prompt(9 + index, seed=count) for index in range(count)])
    check(llm, [random_prompt(4), random_prompt(126), random_prompt(300)], greedy(12))


@pytest.mark.parametrize(
    ("mode", "passes"), [("FULL_DECODE_ONLY", 1), *[(mode, 0) for mode in MODES[1:]]]
)
def test_replay_runs_no_model_code(mode, passes):
    llm = graphed(mode)
    with ops.count_calls() as calls:
        generate(llm, [random_prompt(20, seed=9)], greedy(10))
    assert calls["npu_swiglu"] == 2 * passes


@pytest.mark.parametrize("mode", MODES)
def test_padding_touches_only_the_reserved_block(mode):
    llm = graphed(mode)
    cache = worker(llm).attention[0].keys
    cache[0].zero_()
    before = cache.cpu().clone()
    generate(llm, [random_prompt(10, seed=len(mode))], greedy(5))
    changed = (cache.cpu() != before).flatten(2).any(dim=2)
    assert changed[0].any()
    blocks, offsets = torch.nonzero(changed[1:], as_tuple=True)
    assert len(set(blocks.tolist())) == 1
    assert offsets.tolist() == list(range(14))


def test_the_default_is_full_graphs_for_decoding():
    assert worker(engine()).runner.forward.plan.mode == CUDAGraphMode.FULL_DECODE_ONLY
    assert not worker(engine(async_scheduling=False, enforce_eager=True)).runner.forward.recordings


def test_a_deep_model_gets_fewer_sizes(monkeypatch):
    config = worker(graphed("FULL_AND_PIECEWISE")).vllm_config
    monkeypatch.setattr(config.compilation_config, "cudagraph_capture_sizes", list(range(1, 65)))
    plan = GraphPlan(config, layers=94, copies=1)
    assert GRAPH_BUDGET - 96 < len(plan.sizes) * 96 <= GRAPH_BUDGET < 2048
    assert (plan.sizes[0], plan.sizes[-1]) == (1, 64)
