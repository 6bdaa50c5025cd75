"""Engines of several ranks, each against transformers. They are costly, so each checks much."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import EngineArgs, SamplingParams
from vllm.config import ParallelConfig, PoolerConfig, VllmConfig
from vllm.sampling_params import StructuredOutputsParams

from ascend_ref import ops
from ascend_ref.device.choice import DeviceError
from ascend_ref.device.current import current_device
from ascend_ref.options import ENGINE_LIMITS
from ascend_ref.parallel.options import refusals
from ascend_ref.parallel.ranks import device_index
from tools.adapters import check_adapters, request_for, tiny_adapter
from tools.mixtures import decisive
from tools.oracle import TOLERANCE, check, generate, greedy, reference, worst_error
from tools.pictures import check_pictures, noise, tiny_vision_model
from tools.ranks import Ranks
from tools.tiny import ENGINE, random_prompt, tiny_model

emulated, thorough = pytest.mark.emulated, pytest.mark.thorough
PROMPTS = [random_prompt(length) for length in (1, 7, 130, 300)]
GRAPHS = {"compilation_config": {"cudagraph_capture_sizes": [4]}}
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
EMBEDDINGS = ["q_proj", "v_proj", "o_proj", "embed_tokens", "lm_head"]


def experts_model():
    shape = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    model = tiny_model("qwen3_moe", **shape)
    return model if current_device().type == "cpu" else decisive(model)  # for half precision


def products_while(llm, action):
    """The matrix products that each rank makes outside graphs."""

    def begin(worker):
        worker.counting = ops.count_calls()
        worker.calls = worker.counting.__enter__()

    def end(worker):
        worker.counting.__exit__(None, None, None)
        return worker.calls["linear"]

    llm.collective_rpc(begin)
    action()
    return llm.collective_rpc(end)


def alive(process):
    """vLLM kills a worker that is stuck in a collective, and does not reap it."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_a_killed_worker_ends(llm, rank):
    """Nothing here is timed: without vLLM's monitor, the wait would end in another error."""
    workers = [psutil.Process(pid) for pid in llm.collective_rpc(lambda _: psutil.Process().pid)]
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(generate, llm, [[5]] * 64, greedy(1000))
        time.sleep(1)
        workers[rank].kill()
        with pytest.raises(Exception, match=r"failed|cancelled|EngineCore") as failure:
            running.result()
    assert not isinstance(failure.value, TimeoutError)
    deadline = time.monotonic() + 60
    while any(map(alive, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@emulated
def test_tensor_parallelism_with_adapters_until_a_worker_is_killed(tmp_path):
    model = tiny_model(num_key_value_heads=1)  # which both ranks then hold
    visible = {"ASCEND_RT_VISIBLE_DEVICES": "1,4,6"}
    options = {"enable_lora_embedding_modules": True, "device_ids": [1, 2], **LORA, **GRAPHS}
    with Ranks(model, visible, tensor_parallel_size=2, **options) as llm:
        check(llm, PROMPTS)
        adapters = [tiny_adapter(model), None, tiny_adapter(model, 1, target_modules=EMBEDDINGS)]
        check_adapters(llm, PROMPTS[1:], adapters, greedy(4))
        # The prompt takes 2 x 4 products and each of the 6 steps a head. The rest is replayed.
        assert products_while(llm, lambda: generate(llm, PROMPTS[1:2], greedy(6))) == [14, 14]

        # Only the second rank holds the changed row, and both must refuse.
        weights = Path(shutil.copytree(adapters[2].path, tmp_path / "changed"))
        tensors = load_file(weights := weights / "adapter_model.safetensors")
        tensors["base_model.model.lm_head.base_layer.weight"][-1] += 1
        save_file(tensors, weights)
        (output,) = generate(llm, PROMPTS[:1], greedy(), lora_request=request_for(weights.parent))
        assert "neither a LoRA weight" in output.outputs[0].stop_reason

        # Unseeded ranks must draw the same tokens, or each would cache another's.
        for output in generate(llm, PROMPTS[:2], SamplingParams(logprobs=1, max_tokens=6)):
            assert worst_error(model, output, greedy=False) <= TOLERANCE[llm.model_config.dtype]

        cards = llm.collective_rpc(lambda w: {p.device.index for p in w.get_model().parameters()})
        assert cards == ([{None}] * 2 if current_device().type == "cpu" else [{1}, {2}])
        assert llm.collective_rpc(lambda worker: worker.hardware.ranks) == [2, 2]
        assert_a_killed_worker_ends(llm, 1)


def exercise_pipeline(llm, model):
    lengths = [greedy(3 + 2 * index, prompt_logprobs=1) for index in range(4)]
    check(llm, PROMPTS, lengths)
    check_adapters(llm, PROMPTS[:3], [tiny_adapter(model), None, tiny_adapter(model)], greedy(4))
    narrow = tiny_model(num_hidden_layers=3, intermediate_size=192)
    misfit = tiny_adapter(narrow, target_modules=["up_proj"], layers_to_transform=[0])
    (output,) = generate(llm, PROMPTS[:1], greedy(), lora_request=misfit)
    assert (
        "layers.0.mlp.up_proj has shapes" in output.outputs[0].stop_reason
    )  # from the first stage

    choices = StructuredOutputsParams(choice=["north", "south"])
    params = [SamplingParams(structured_outputs=choices), greedy(6, presence_penalty=2.0)]
    chosen, penalised = generate(llm, PROMPTS[:2], params)
    assert chosen.outputs[0].text in ("north", "south")
    assert worst_error(model, penalised, greedy=False) <= TOLERANCE[llm.model_config.dtype]

    check(llm, [random_prompt(122 + index, seed=3) for index in range(6)], greedy(10))
    metrics = llm.call(lambda llm: {m.name: getattr(m, "value", 0) for m in llm.get_metrics()})
    assert metrics["vllm:num_preemptions"] > 0


SMALL_CACHE = {"num_gpu_blocks_override": 7, "max_model_len": 384, "disable_log_stats": False}


def test_a_pipeline_of_three_stages():
    model = tiny_model(num_hidden_layers=3)
    with Ranks(model, pipeline_parallel_size=3, **LORA, **GRAPHS, **SMALL_CACHE) as llm:
        assert llm.call(lambda llm: llm.llm_engine.vllm_config.scheduler_config.async_scheduling)
        exercise_pipeline(llm, model)
        assert_a_killed_worker_ends(llm, 0)


def exercise_replicas(llm):
    model, limit = llm.model_config.model, TOLERANCE[llm.model_config.dtype]
    for ranks in ([0, 0, 0, 0], [1, 1, 1, 1], [0, 1, 1, 0]):
        prompts = [random_prompt(len(prompt), seed=sum(ranks)) for prompt in PROMPTS]
        for output in generate(llm, prompts, greedy(6), ranks=ranks):
            assert worst_error(model, output) <= limit, ranks
    first, second = generate(llm, [PROMPTS[1]] * 2, SamplingParams(ignore_eos=True), ranks=[0, 1])
    assert first.outputs[0].token_ids != second.outputs[0].token_ids  # each has its own seeds


def test_replicas_share_experts_in_graphs_while_one_is_idle():
    options = {"enable_expert_parallel": True, "enable_ep_weight_filter": True, **GRAPHS}
    with Ranks(experts_model(), data_parallel_size=2, **options) as llm:
        exercise_replicas(llm)
        held = llm.collective_rpc(
            lambda w: {len(p) for n, p in w.get_model().named_parameters() if "w2_weight" in n}
        )
        assert held == [{4}]
        # The first replica joins the other's prompt eagerly, and then replays with it.
        short, long = (
            products_while(llm, lambda n=n: generate(llm, [[5] * 9], greedy(n), ranks=[1]))
            for n in (2, 40)
        )
        assert short == long and short[0] > 0


def test_every_option_is_honoured_or_limited():
    ours = {"tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel", "rank"}
    ours |= {"assigned_physical_gpu_ids", "distributed_timeout_seconds", "ray_runtime_env"}
    # vLLM's engine, executors and loader act on these, whatever the platform.
    theirs = {"distributed_executor_backend", "placement_group", "worker_cls", "world_size"}
    theirs |= {"worker_extension_cls", "master_addr", "master_port", "node_rank", "nnodes"}
    theirs |= {"cpu_distributed_timeout_seconds", "dp_sync_interval", "enable_shm_tensor_arena"}
    theirs |= {"numa_bind", "numa_bind_nodes", "numa_bind_cpus", "enable_ep_weight_filter"}
    theirs |= {"is_moe_model", "disable_custom_all_reduce"}
    # vLLM itself refuses the first two here, and the rest only tune something that is refused.
    refused = {"enable_eplb", "enable_elastic_ep", "eplb_config", "elastic_ep_max_dp_size"}
    refused |= {"dbo_schedule", "fault_tolerance_config"}
    refused |= {path.removeprefix("parallel_config.") for path, _, _ in ENGINE_LIMITS}
    names = {field.name for field in fields(ParallelConfig)} - ours - theirs - refused
    limited = {name for name in names if not name.startswith(("_", "data_parallel_"))}
    config = VllmConfig()
    vars(config.parallel_config).update(dict.fromkeys(limited, "unheard of"))
    named = {problem.partition(" must be ")[0] for problem in refusals(config)}
    assert named == {f"parallel_config.{name}" for name in limited}


NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"decode_context_parallel_size": 2, "tensor_parallel_size": 4}, "never split"),
        (
            {"all2all_backend": "deepep_v2", "max_parallel_loading_workers": 2},
            "(?s)gather.*ign",
        ),
        ({"pipeline_parallel_size": 2, "speculative_config": NGRAM}, "each stage would wait"),
        ({"disable_nccl_for_dp_synchronization": False}, "between their CPUs"),
        ({"enable_eplb": True}, "not supported on this platform"),
    ],
)
def test_refusals(options, reason):
    with pytest.raises(ValueError, match=reason):
        EngineArgs(model=tiny_model(), **ENGINE, **options).create_engine_config()


def test_too_few_visible_devices(monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "3,5")
    config = ParallelConfig(tensor_parallel_size=4)
    assert device_index(config, 1) == 1
    with pytest.raises(DeviceError, match="at least 3 ranks"):
        device_index(config, 2)


@thorough
@emulated
def test_a_synchronous_pipeline_of_split_stages_in_piecewise_graphs():
    model = tiny_model(num_hidden_layers=3)
    graphs = {"cudagraph_mode": "PIECEWISE", "cudagraph_capture_sizes": [4, 16]}
    options = {"async_scheduling": False, "compilation_config": graphs, **LORA, **SMALL_CACHE}
    with Ranks(model, tensor_parallel_size=2, pipeline_parallel_size=2, **options) as llm:
        exercise_pipeline(llm, model)


@thorough
def test_fused_checkpoints_and_lookup_drafts_on_two_eager_ranks():
    model = tiny_model("phi3", hidden_size=256, pad_token_id=0)
    options = {"speculative_config": NGRAM, "enforce_eager": True, **LORA}
    with Ranks(model, tensor_parallel_size=2, **options) as llm:
        check_adapters(llm, [PROMPTS[1] * 5, PROMPTS[2]], [tiny_adapter(model), None], greedy(20))


@thorough
def test_pipelines_with_windows_images_and_pooling():
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    model = tiny_model("gemma3_text", num_hidden_layers=3, sliding_window=100, layer_types=kinds)
    with Ranks(model, pipeline_parallel_size=2, **GRAPHS) as llm:
        check(llm, PROMPTS)
    with Ranks(tiny_vision_model("qwen2_vl"), pipeline_parallel_size=2, **GRAPHS) as llm:
        check_pictures(llm, [("Look: <image>", [noise(168, 140)]), ("Nothing", [])], greedy(5))
    model, pooler = tiny_model("qwen3"), PoolerConfig(seq_pooling_type="LAST", use_activation=False)
    with Ranks(model, pipeline_parallel_size=2, runner="pooling", pooler_config=pooler) as llm:
        inputs = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
        outputs = llm.call(lambda llm: llm.embed(inputs, use_tqdm=False))
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        expected = reference(model).model(torch.tensor([prompt])).last_hidden_state[0, -1]
        torch.testing.assert_close(
            torch.tensor(output.outputs.embedding), expected, atol=1e-4, rtol=0
        )


@thorough
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"tensor_parallel_size": 2, "enable_expert_parallel": True}, marks=emulated),
        {"tensor_parallel_size": 2, "speculative_config": NGRAM},
        {"pipeline_parallel_size": 2, "enable_expert_parallel": True},
    ],
    ids=["sequence-parallel", "sharded-experts", "pipeline"],
)
def test_two_replicas_of_two_ranks(options):
    with Ranks(experts_model(), data_parallel_size=2, **options, **GRAPHS) as llm:
        exercise_replicas(llm)


@thorough
def test_dense_replicas_divide_the_host():
    with Ranks(data_parallel_size=2, **GRAPHS) as llm:
        exercise_replicas(llm)
        assert llm.collective_rpc(lambda worker: worker.hardware.ranks) == [2]
