"""DeepSeek's latent attention agrees with transformers, and its predictor drafts as it should."""

import itertools

import pytest
import torch
from vllm import EngineArgs

from ascend_ref import ops
from tools.drafting import acceptance, proposals
from tools.oracle import TOLERANCE, check, generate, greedy, worst_error
from tools.ranks import Ranks
from tools.tiny import ENGINE, engine, random_prompt, tiny_model, worker
from tools.tiny_deepseek import LATENT, V3, YARN, regret, with_predictor

emulated, thorough = pytest.mark.emulated, pytest.mark.thorough
LITE = {"q_lora_rank": None, "topk_method": "greedy", "n_group": 1}
FAMILIES = {
    "deepseek-v2-lite": ("deepseek_v2", LATENT | LITE),
    "deepseek-v3-yarn": ("deepseek_v3", V3 | {"rope_parameters": YARN}),
}
CROWDED = {"num_gpu_blocks_override": 6, "max_model_len": 640, "disable_log_stats": False}
SCHEDULE = {"num_speculative_tokens": 3, "num_speculative_tokens_per_batch_size": [(1, 8, 3)]}
MTP = {"speculative_config": {"method": "mtp", **SCHEDULE}}


def graphs(mode, *sizes):
    return {"compilation_config": {"cudagraph_mode": mode, "cudagraph_capture_sizes": list(sizes)}}


def checkpoint(name, **more):
    family, changes = FAMILIES[name]
    return tiny_model(family, **changes | more)


@emulated
@pytest.mark.parametrize("name", FAMILIES)
def test_family(name):
    mode = "PIECEWISE" if "v2" in name else "FULL"
    llm, shared = engine(checkpoint(name), **CROWDED, **graphs(mode, 2, 8)), random_prompt(128)
    with acceptance(llm) as counts:
        check(llm, [shared + random_prompt(400)], greedy(3))  # in three chunks
        (cached,) = check(llm, [shared + random_prompt(5)], greedy(3))  # a prompt in a graph
        check(llm, [random_prompt(length, seed=1) for length in (125, 124, 1, 123)], greedy(8))
    assert cached.num_cached_tokens == 128 and counts.preempted

    with ops.count_calls() as calls:
        generate(llm, [random_prompt(50)], greedy(4))
    assert calls["npu_transpose_batchmatmul"] == 2 * 2  # the prompt's: decoding is replayed
    assert calls["npu_mrope"] == calls["npu_scatter_pa_kv_cache"] == 2
    layer = worker(llm).attention[0]
    assert (layer.keys.shape, layer.values.shape) == ((6, 128, 1, 512), (6, 128, 1, 64))


@emulated
def test_new_weights_reach_the_absorbed_matrices():
    first, second = (checkpoint("deepseek-v3-yarn", seed=seed) for seed in (0, 1))
    llm = engine(first, enable_sleep_mode=True, **graphs("FULL_DECODE_ONLY", 1))
    llm.sleep(level=2)
    llm.wake_up()
    llm.collective_rpc("reload_weights", kwargs={"weights_path": second})
    (output,) = generate(llm, [random_prompt(20)], greedy(3))
    assert worst_error(second, output) <= TOLERANCE[llm.model_config.dtype]


@thorough
@emulated
def test_128_heads_in_bfloat16():
    wide = {"num_attention_heads": 128, "num_key_value_heads": 128, "num_hidden_layers": 1}
    model = checkpoint("deepseek-v3-yarn", **wide)
    check(engine(model, dtype="bfloat16", enforce_eager=True), [random_prompt(20)], greedy(3))


def drafts_truly(llm):
    shared = random_prompt(128, seed=1)
    with acceptance(llm) as counts, proposals(llm) as made:
        generate(llm, [shared + random_prompt(135)], greedy(1))
        (cached,) = check(llm, [shared + random_prompt(135)], greedy(8))
        check(llm, [random_prompt(length, seed=2) for length in (120, 119, 1, 118)], greedy(16))
    assert cached.num_cached_tokens >= 128 and counts.preempted
    assert 0.3 < counts.by_position[0] / counts.drafted_by_position[0] < 1
    assert all(a >= b > 0 for a, b in itertools.pairwise(counts.by_position))
    assert max(regret(*proposal) for proposal in made) <= TOLERANCE[llm.model_config.dtype]


@emulated
def test_the_predictor_in_graphs():
    llm = engine(with_predictor(), **MTP, **CROWDED, **graphs("FULL_DECODE_ONLY", 4, 16))
    drafts_truly(llm)
    with ops.count_calls() as calls:
        generate(llm, [random_prompt(100)], greedy(12))
    assert calls["npu_mrope"] == 2 + 1  # the prompt, in the target's layers and in the predictor


@thorough
@emulated
@pytest.mark.parametrize(
    "options",
    [{"enforce_eager": True, "async_scheduling": False}, graphs("PIECEWISE", 4, 16)],
    ids=["eager", "piecewise"],
)
def test_the_predictor_in_other_modes(options):
    drafts_truly(engine(with_predictor(), **MTP, **CROWDED, **options))


@emulated
def test_w8a8_at_load():
    options = {"quantization": "w8a8_dynamic", "dtype": "float16", "disable_log_stats": False}
    llm = engine(with_predictor(), **MTP, **options, **graphs("FULL_DECODE_ONLY", 4))
    with acceptance(llm) as counts, ops.count_calls() as calls:
        (output,) = generate(llm, [random_prompt(200)], greedy(16))
    assert calls["npu_quant_matmul"] >= 3 * 3 and 0 < counts.accepted < counts.drafted
    assert worst_error(with_predictor(), output) <= TOLERANCE[torch.bfloat16]  # eight bits each


@thorough
def test_heads_and_drafts_on_two_ranks():
    options = {**MTP, **CROWDED, **graphs("FULL_DECODE_ONLY", 4, 16)}
    prompts = [random_prompt(length) for length in (200, 1, 120)]

    def accepted(llm):
        with acceptance(llm) as counts:
            check(llm, prompts, greedy(16))
        return counts.by_position.tolist()

    with Ranks(with_predictor(), tensor_parallel_size=2, **options) as llm:
        assert llm.collective_rpc(lambda worker: worker.attention[0].num_heads) == [2, 2]
        assert llm.call(accepted) == accepted(engine(with_predictor(), **options))


@pytest.mark.parametrize(
    ("changes", "options", "named"),
    [
        ({"kv_lora_rank": 256}, {}, "kv_lora_rank must be 512"),
        ({"qk_rope_head_dim": 32}, {}, "qk_rope_head_dim must be 64"),
        ({"num_attention_heads": 12}, {}, "heads, not 12"),
        ({"index_topk": 2048}, {}, "sparse attention"),
        ({"rope_interleave": False}, {}, "rope_interleave"),
        ({"attention_bias": True}, {}, "attention_bias"),
        ({}, {"enable_lora": True}, "LoRA is not built"),
        ({"num_nextn_predict_layers": 3}, MTP, "num_nextn_predict_layers"),
        ({}, MTP | {"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
        ({}, MTP | {"data_parallel_size": 2}, "data_parallel_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(changes, options, named):
    model = tiny_model("deepseek_v3", **V3 | {"num_nextn_predict_layers": 1} | changes)
    with pytest.raises(ValueError, match=f"(?s)cannot honour.*{named}"):
        EngineArgs(model=model, **options, **ENGINE).create_engine_config()
