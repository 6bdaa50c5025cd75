"""Sleep, weight updates, scheduling policies and profiles, on engines that no other test shares."""

import copy
import gzip
import json
import shutil
from functools import cache
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from vllm import LLM, EngineArgs

from ascend_ref import ops
from ascend_ref.device.current import current_device
from tests.fixtures.make import HERE, SOURCE
from tools import tiny_deepseek, tiny_drafters
from tools.adapters import check_adapters, request_for, tiny_adapter
from tools.oracle import TOLERANCE, check, generate, greedy, reference, worst_error
from tools.pictures import check_pictures, noise, tiny_vision_model
from tools.ranks import Ranks
from tools.tiny import ENGINE, engine, finest, random_prompt, scratch, tiny_model, worker

emulated, thorough = pytest.mark.emulated, pytest.mark.thorough
PROMPTS = [random_prompt(5), random_prompt(140)]
OWN = {
    "enable_sleep_mode": True,
    "compilation_config": {"cudagraph_capture_sizes": [2]},
    "weight_transfer_config": {"backend": "inproc"},
}
FAMILIES = {
    "deepseek_v3": tiny_deepseek.V3,
    "gemma3_text": {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}


def answers(llm, **options):
    llm.reset_prefix_cache()
    outputs = generate(llm, PROMPTS, greedy(4), **options)
    return [(o.outputs[0].token_ids, o.outputs[0].cumulative_logprob) for o in outputs]


def assert_runs(llm, model):
    llm.reset_prefix_cache()
    for output in generate(llm, PROMPTS, greedy(4)):
        assert worst_error(model, output) <= TOLERANCE[llm.model_config.dtype]


def tensors(model):
    return [item for file in Path(model).glob("*.safetensors") for item in load_file(file).items()]


def reload(llm, **options):
    llm.collective_rpc("reload_weights", kwargs=options)


def incomplete(llm):
    return llm.collective_rpc("has_incomplete_weight_update")[0]


def assert_sleeps(llm, **options):
    """Both levels leave every bit of the output as it was."""
    before = answers(llm, **options)
    llm.sleep(1)
    assert llm.wake_up()
    assert answers(llm, **options) == before
    llm.sleep(2)
    assert not llm.wake_up(["weights"])
    assert incomplete(llm)
    reload(llm)
    assert llm.wake_up(["kv_cache"])
    assert not incomplete(llm)
    assert answers(llm, **options) == before


@cache
def dense():
    traces = {"profiler": "torch", "torch_profiler_dir": str(scratch() / "traces")}
    settings = {"scheduling": "prefill_first", "step_profile": True}
    options = {"enable_lora": True, "profiler_config": traces, "additional_config": settings}
    return engine(tiny_model(tie_word_embeddings=True), **OWN, **options)


@emulated
def test_sleep_with_adapters_graphs_and_tied_weights():
    llm = dense()
    adapter = tiny_adapter(llm.model_config.model)
    check_adapters(llm, PROMPTS, [adapter, None], greedy(4))
    assert_sleeps(llm, lora_request=[adapter, None])
    with ops.count_calls() as calls:
        generate(llm, [random_prompt(3), random_prompt(4)], greedy(6))
    assert calls["npu_swiglu"] == 2  # the prompts' step: the rest were replayed


def in_use():
    if current_device().type == "cpu":
        return psutil.Process().memory_info().rss
    free, total = torch.npu.mem_get_info()
    return total - free


@emulated
def test_memory_falls_by_each_tag():
    model, cache_bytes = tiny_model(intermediate_size=16384), 32 << 20
    options = {"kv_cache_memory_bytes": cache_bytes, "sleep_preserve_parameter_names": ["*norm*"]}
    llm = engine(model, **OWN, **options, enforce_eager=True)
    own = worker(llm)
    weight_bytes = sum(weight.nbytes for weight in own.get_model().parameters())
    for cache_tensor in own.sleeper.memory["kv_cache"]:
        cache_tensor.fill_(1)  # a page counts only once it is used
    own.hardware.trim()
    awake = in_use()
    llm.sleep(0)
    llm.release_kv_cache_memory()
    assert awake - (without_cache := in_use()) > 0.9 * cache_bytes
    llm.sleep(1)
    assert without_cache - (asleep := in_use()) > 0.8 * weight_bytes
    with pytest.raises(RuntimeError, match="wake_up"):
        reload(llm)
    llm.wake_up(["weights"])
    assert in_use() - asleep > 0.8 * weight_bytes
    llm.wake_up()
    llm.sleep(2)
    llm.wake_up()
    reload(llm, weights_iterator=[item for item in tensors(model) if "norm" not in item[0]])
    assert not incomplete(llm)
    check(llm, PROMPTS[:1], greedy(2))


@emulated
def test_requests_survive_a_sleep_and_a_resume_without_waking():
    llm = dense()
    llm.enqueue([{"prompt_token_ids": prompt} for prompt in PROMPTS], greedy(6), use_tqdm=False)
    for _ in range(3):
        llm.llm_engine.step()
    llm.sleep(1, mode="keep")
    llm.llm_engine.engine_core.engine_core.resume_scheduler()
    outputs = llm.wait_for_completion(use_tqdm=False)
    llm.wake_up()
    assert [len(output.outputs[0].token_ids) for output in outputs] == [6, 6]
    for output in outputs:
        assert worst_error(llm.model_config.model, output) <= TOLERANCE[llm.model_config.dtype]


@emulated
def test_each_way_to_update_weights():
    llm = dense()
    first, second = llm.model_config.model, tiny_model(seed=1, tie_word_embeddings=True)
    sums = llm.collective_rpc("compute_weight_checksums")
    reload(llm, weights_path=second)
    assert_runs(llm, second)
    assert not set(sums[0].items()) & set(llm.collective_rpc("compute_weight_checksums")[0].items())

    for item in reference(first).named_parameters():  # a trainer's: float32, with gradients
        llm.collective_rpc(lambda own, item=item: own.model_runner.model.load_weights([item]))
    assert llm.collective_rpc("compute_weight_checksums") == sums
    assert_runs(llm, first)

    llm.collective_rpc("reset_weights")
    llm.init_weight_transfer_engine({"init_info": {}})
    llm.start_weight_update()
    for half in (tensors(second)[::2], tensors(second)[1::2]):
        assert incomplete(llm)
        llm.update_weights({"update_info": {"weights": half}})
    llm.finish_weight_update()
    assert not incomplete(llm)
    assert_runs(llm, second)

    def negate(model):  # on a card this moves the weight, from under the graphs
        weight = model.model.layers[0].mlp.down_proj.weight
        weight.copy_(-weight.cpu())

    llm.apply_model(negate)
    network = copy.deepcopy(reference(second)).requires_grad_(False)
    negate(network)
    assert_runs(llm, network)
    reload(llm, weights_path=first)


def test_the_patch_on_load_weights_is_still_needed():
    model = worker(dense()).get_model()
    shard = [item for item in tensors(dense().model_config.model) if "q_proj" in item[0]]
    with pytest.raises((AttributeError, RuntimeError)):
        type(model).load_weights(model, shard)


def test_a_bad_call_names_its_fault_and_harms_nothing():
    llm, down = dense(), "model.layers.0.mlp.down_proj.weight"
    before = answers(llm)
    for method, arguments, named in [
        ("sleep", [3], "level 3"),
        ("discard", [("weights",)], "kv_cache"),
        ("reload_weights", [[("model.nowhere.weight", torch.ones(1))]], "nowhere"),
        ("reload_weights", [[(down, torch.ones(2, 2))]], None),
        ("reload_weights", [None, str(scratch())], None),
        ("reload_weights", [[], None, False], "is_checkpoint_format"),
        ("update_weights", [{"weights": []}], "start_weight_update"),
        ("finish_weight_update", [], "start_weight_update"),
        ("init_weight_transfer_engine", [{"master_port": 1}], "master_port"),
        ("start_draft_weight_update", [], "drafter"),
        ("save_tensorized_model", [None], "save_sharded_state"),
        ("update_config", [{}], "weights_path"),
        ("profile", [True, "../up"], "profile_prefix"),
        ("elastic_ep_execute", [], "elastic_ep_execute"),
    ]:
        with pytest.raises((ValueError, RuntimeError, AssertionError), match=named):
            llm.collective_rpc(method, args=tuple(arguments))
    assert answers(llm) == before
    assert llm.collective_rpc("probe_forward") == [None]
    reload(llm)


@emulated
@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("llama", "w8a8_dynamic"),
        pytest.param("llama", "w4a16", marks=thorough),
        pytest.param("qwen3_moe", "w8a8_dynamic", marks=thorough),
        pytest.param("deepseek_v3", "w8a8_dynamic", marks=thorough),
    ],
)
def test_a_quantized_model_is_rounded_again(family, scheme):
    first, second = (tiny_model(family, seed, **FAMILIES.get(family, {})) for seed in (1, 0))
    options = {**OWN, "quantization": scheme, "dtype": "float16"}
    llm = engine(first, **options)
    assert_sleeps(llm)
    before, new = answers(llm), tensors(second)
    with pytest.raises(ValueError, match="No weight was changed"):
        reload(llm, weights_iterator=new[1:])
    assert answers(llm) == before
    llm.start_weight_update()
    for item in new:
        llm.update_weights({"update_info": {"weights": [item]}})
    llm.finish_weight_update()
    assert answers(llm) == answers(engine(second, **options)) != before


@thorough
@emulated
@pytest.mark.parametrize("name", sorted(path.parent.name for path in HERE.glob("*/config.json")))
def test_every_checkpoint_format_sleeps_and_reloads(name):
    options = {"tokenizer": str(SOURCE), "dtype": "float16", "max_model_len": 256}
    assert_sleeps(engine(str(HERE / name), **OWN, **options))


@emulated
@pytest.mark.parametrize(
    "family", ["qwen3_moe", "deepseek_v3", pytest.param("gemma3_text", marks=thorough)]
)
def test_other_kinds_of_layer(family):
    first, second = (tiny_model(family, seed, **FAMILIES[family]) for seed in (0, 1))
    llm = engine(first, dtype=finest("bfloat16" if family == "gemma3_text" else "float16"), **OWN)
    assert_sleeps(llm)
    for part in range(3):  # each takes some shards of a fused layer, and some of the experts
        llm.apply_model(lambda model, part=part: model.load_weights(tensors(second)[part::3]))
    assert_runs(llm, second)


@thorough
@emulated
def test_images_and_pooling():
    llm = engine(tiny_vision_model("qwen2_vl"), **OWN)
    encoder = engine(tiny_model("bert", head="", num_attention_heads=2), **OWN, max_model_len=192)
    (before,) = encoder.embed("Hello", use_tqdm=False)
    for each in (llm, encoder):
        each.sleep(1)
        each.wake_up()
        each.sleep(2)
        each.wake_up()
        reload(each)
        assert each.collective_rpc("probe_forward") == [None] and not incomplete(each)
    check_pictures(llm, [("<image>?", [noise(112, 112)])], greedy(3))
    assert encoder.embed("Hello", use_tqdm=False)[0].outputs == before.outputs


@emulated
@pytest.mark.parametrize("method", ["eagle3", pytest.param("draft_model", marks=thorough)])
def test_a_drafter_sleeps_too(method):
    drafting = {"method": method, "model": tiny_drafters.drafter(method)}
    drafting["num_speculative_tokens_per_batch_size"] = [(1, 8, 2)]
    drafting["num_speculative_tokens"] = 2
    settings = {"scheduling": "paced", "target_token_ms": 1e6, "step_profile": True}
    options = {"speculative_config": drafting, "additional_config": settings}
    llm = engine(tiny_drafters.target(), **OWN, **options)
    check(llm, PROMPTS * 3)  # the budget grows to its limit
    (head,) = worker(llm).drafter.models
    weights = {name: weight.cpu().clone() for name, weight in head.named_parameters()}
    assert_sleeps(llm)
    assert all(torch.equal(weight.cpu(), weights[name]) for name, weight in head.named_parameters())
    assert llm.collective_rpc("step_profile")[0]["draft"] > 0


@thorough
@pytest.mark.parametrize(
    ("family", "split"),
    [
        ("llama", {"tensor_parallel_size": 2}),
        (
            "llama",
            {"pipeline_parallel_size": 2, "additional_config": {"scheduling": "prefill_first"}},
        ),
        ("qwen3_moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("deepseek_v3", {"tensor_parallel_size": 2}),
    ],
)
def test_two_ranks_sleep_and_take_their_own_shards(family, split):
    first, second = (tiny_model(family, seed, **FAMILIES.get(family, {})) for seed in (0, 1))
    with Ranks(first, **split, **OWN | {"weight_transfer_config": None}) as ranks:

        def cycle(llm):
            llm.sleep(2)
            llm.wake_up()
            with pytest.raises(RuntimeError, match="no update is open"):
                llm.collective_rpc("finish_weight_update")
            llm.collective_rpc("reload_weights", kwargs={"weights_path": second})
            llm.sleep(1)
            llm.wake_up()
            return llm.collective_rpc("probe_forward")

        assert ranks.call(cycle) == [None, None]
        for output in generate(ranks, PROMPTS, greedy(4)):
            assert worst_error(second, output) <= TOLERANCE[ranks.model_config.dtype]


@thorough
def test_a_predictor_outlives_its_targets_weights():
    drafting = {"method": "mtp", "num_speculative_tokens": 1}
    drafting["num_speculative_tokens_per_batch_size"] = [(1, 8, 1)]
    assert_sleeps(engine(tiny_deepseek.with_predictor(), **OWN, speculative_config=drafting))


def test_a_sharded_state_loads_again(tmp_path):
    model = dense().model_config.model
    shutil.copytree(model, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    dense().llm_engine.engine_core.save_sharded_state(str(tmp_path / "copy"))
    llm = engine(str(tmp_path / "copy"), load_format="sharded_state", enforce_eager=True)
    assert_runs(llm, model)


def test_an_engine_started_on_dummy_weights_takes_real_ones():
    llm = engine(load_format="dummy", enforce_eager=True)
    reload(llm)
    assert_runs(llm, tiny_model())


def test_a_model_that_cannot_fit_is_refused():
    width = psutil.virtual_memory().total // 4096  # no one matrix is too large, but all are
    changes = {"intermediate_size": width, "num_hidden_layers": 16}
    with pytest.raises(ValueError, match="--tensor-parallel-size"):
        LLM(tiny_model(), **ENGINE, hf_overrides=changes)
    with pytest.raises(ValueError, match="num_gpu_blocks_override"):
        LLM(tiny_model(), **ENGINE, num_gpu_blocks_override=psutil.virtual_memory().total >> 17)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"additional_config": {"schedule": "paced"}}, "schedule: Extra"),
        ({"additional_config": {"scheduling": "fastest"}}, "prefill_first"),
        ({"additional_config": {"step_profile": "yes"}}, "step_profile"),
        ({"additional_config": {"target_token_ms": 20}}, "paced"),
        ({"additional_config": {"scheduling": "paced", "target_token_ms": 0}}, "greater than 0"),
        ({"additional_config": {"scheduling": "paced"}, "enable_chunked_prefill": False}, "chunk"),
        ({"additional_config": {"scheduling": "paced"}, "scheduler_cls": "a.B"}, "scheduler_cls"),
        ({"weight_transfer_config": {"backend": "nccl"}}, "inproc or file"),
        ({"profiler_config": {"profiler": "cuda"}}, "profiler"),
    ],
)
def test_bad_settings_are_refused(options, named):
    with pytest.raises(ValueError, match=named):
        EngineArgs(model=tiny_model(), **options).create_engine_config()


@pytest.mark.parametrize("policy", ["prefill_first", "paced"])
@pytest.mark.parametrize("overlap", [True, pytest.param(False, marks=thorough)])
def test_policies_under_pressure(policy, overlap):
    """Arrivals among answers, with too few blocks and adapters' seats, and a bad adapter."""
    settings = {"scheduling": policy} | ({"target_token_ms": 1e-3} if policy == "paced" else {})
    options = {"num_gpu_blocks_override": 6, "max_model_len": 512, "enable_lora": True}
    llm = engine(
        additional_config=settings, async_scheduling=overlap, enforce_eager=True, **options
    )
    lengths = [120, 250, 9, 300, 127, 3]
    adapters = [tiny_adapter(seed=0), None, tiny_adapter(seed=1)] * 2
    check_adapters(llm, [random_prompt(length) for length in lengths], adapters, greedy(12))
    (failed,) = generate(llm, PROMPTS[:1], greedy(), lora_request=request_for(scratch()))
    assert failed.outputs[0].finish_reason == "error"


@pytest.mark.parametrize("older", [True, False])
def test_pacing_holds_whichever_step_the_clock_shows(older, monkeypatch):
    """Under asynchronous scheduling, a card is busy with the older step and the host the newer."""
    settings = {"scheduling": "paced", "target_token_ms": 30}
    llm = engine(additional_config=settings, enforce_eager=True)
    scheduler, sizes = llm.llm_engine.engine_core.engine_core.scheduler, []
    update = scheduler.update_from_output
    scheduler.budget, scheduler.last_result, done = 192, 0, []

    def timed(schedule, output):
        sizes.append(schedule.total_num_scheduled_tokens)
        done.append(sizes[-1] if older or not scheduler.issued else scheduler.issued[-1].tokens)
        return update(schedule, output)

    monkeypatch.setattr(scheduler, "update_from_output", timed)
    scheduler.clock = lambda: 0.010 * len(done) + 0.00025 * sum(done)  # so 80 tokens fit
    llm.reset_prefix_cache()
    generate(llm, [[5], random_prompt(1000), random_prompt(999)], [greedy(40), *[greedy(1)] * 2])
    assert all(76 <= size <= 84 for size in sizes[10:18]), sizes


@emulated
def test_profiles():
    llm = dense()
    llm.collective_rpc("step_profile")
    llm.start_profile("run", delay_iterations=2, max_iterations=3)
    generate(llm, PROMPTS[:1], greedy(8))
    llm.stop_profile()
    (stages,) = llm.collective_rpc("step_profile")
    assert (stages.pop("steps"), stages.pop("draft")) == (8, 0) and min(stages.values()) > 0
    (trace,) = (scratch() / "traces").glob("run_*")
    if trace.is_file():  # torch_npu writes a folder, for CANN's tools to parse
        events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
        names = [event["name"] for event in events]
        assert names.count("prepare") == names.count("sample") == 3
    assert "launch" not in vars(worker(engine()).runner)
