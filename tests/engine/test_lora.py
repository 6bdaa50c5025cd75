"""LoRA against PEFT: mixed batches, the prefix cache, broken adapters and the server."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import EngineArgs
from vllm.config.lora import LoRAConfig
from vllm.lora.request import LoRARequest

from ascend_ref import ops
from ascend_ref.device.transfer import Transfer
from ascend_ref.lora.router import PATIENCE
from ascend_ref.options import lora_limits
from tools.adapters import adapted, check_adapters, request_for, tiny_adapter
from tools.oracle import TOLERANCE, generate, greedy, logits, worst_error
from tools.server import serve
from tools.tiny import VOCAB, engine, random_prompt, tiny_model, worker

emulated = pytest.mark.emulated
WEIGHTS, SETTINGS = "adapter_model.safetensors", "adapter_config.json"
FEW_GRAPHS = {"cudagraph_capture_sizes": [1, 4, 8]}
EVERYTHING = ["q_proj", "v_proj", "down_proj", "embed_tokens", "lm_head"]


def graphed(model=None, **options):
    options = {"max_loras": 4, "compilation_config": dict(FEW_GRAPHS), **options}
    return engine(model, enable_lora=True, **options)


def eager():
    """One adapter at a time, synchronously, with embeddings, in a cache small enough to preempt."""
    plain = {"async_scheduling": False, "enforce_eager": True, "disable_log_stats": False}
    small = {"num_gpu_blocks_override": 6, "max_model_len": 384}
    return engine(enable_lora=True, enable_lora_embedding_modules=True, **plain, **small)


both_engines = pytest.mark.parametrize("start", [graphed, eager])


def assortment():
    return [
        tiny_adapter(r=16, use_rslora=True, lora_alpha=2),
        None,
        tiny_adapter(seed=1, r=3, dtype=torch.float16, target_modules=["k_proj", "up_proj"]),
        tiny_adapter(
            seed=2, rank_pattern={"q_proj": 2, "1.mlp.up_proj": 12}, alpha_pattern={"v_proj": 9}
        ),
        tiny_adapter(seed=3, r=1, target_modules=["o_proj"], layers_to_transform=[1]),
        tiny_adapter(),
    ]


def copy_of(adapter, folder):
    return Path(shutil.copytree(adapter.path, folder, dirs_exist_ok=True))


def finish(llm):
    outputs = {}
    while llm.llm_engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in llm.llm_engine.step()}
    return outputs


def agrees(llm, output, adapter):
    error = worst_error(adapted(llm.model_config.model, adapter), output)
    return error <= TOLERANCE[llm.model_config.dtype]


@emulated
def test_more_adapters_than_slots_among_base_requests_with_chunked_prompts():
    prompts = [random_prompt(length) for length in (1, 130, 200, 300, 7, 129)]
    params = [greedy(4 + index, prompt_logprobs=1) for index in range(6)]
    outputs = check_adapters(graphed(), prompts, assortment(), params)
    for output, adapter in zip(outputs, assortment(), strict=True):
        assert agrees(graphed(), output, None) == (adapter is None)


@emulated
def test_alone_then_together_under_graphs():
    prompt, adapter = random_prompt(12), tiny_adapter()
    for adapters in ([adapter], [None], [adapter, None], [None, adapter, None]):
        check_adapters(graphed(), [prompt] * len(adapters), adapters, greedy(4))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_equals_merged_weights(dtype):
    llm = graphed(dtype=dtype, max_loras=1)
    adapter = tiny_adapter(target_modules=["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"])
    (output,) = generate(llm, [random_prompt(40)], greedy(), lora_request=adapter)
    merged = adapted(tiny_model(), request_for(adapter.path + "/.")).merge_and_unload()
    limit = TOLERANCE[llm.model_config.dtype]
    assert worst_error(merged, output) <= limit < worst_error(tiny_model(), output)


@emulated
def test_embeddings_and_head_survive_preemption():
    llm, adapter = eager(), tiny_adapter(target_modules=EVERYTHING)
    prompts = [random_prompt(122 + index, seed=3) for index in range(4)]
    check_adapters(llm, prompts, [adapter, None, adapter, adapter], greedy(10))
    (preempted,) = [m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions"]
    assert preempted > 0


FAMILIES = {
    "tied": ("llama", {"tie_word_embeddings": True}, EVERYTHING, {}),
    "qwen2": ("qwen2", {}, EVERYTHING, {}),
    "qwen3": ("qwen3", {}, EVERYTHING, {}),
    "window": ("mistral", {"sliding_window": 100}, EVERYTHING, {}),
    "phi3": ("phi3", {"hidden_size": 256, "pad_token_id": 0}, ["qkv_proj", "gate_up_proj"], {}),
    "transformers": ("llama", {}, EVERYTHING, {"model_impl": "transformers"}),
}


@pytest.mark.parametrize("name", [pytest.param("tied", marks=emulated), *list(FAMILIES)[1:]])
def test_families_with_mixed_steps_in_graphs(name):
    family, changes, targets, options = FAMILIES[name]
    model = tiny_model(family, **changes)
    graphs = {"cudagraph_mode": "FULL_AND_PIECEWISE", "cudagraph_capture_sizes": [8, 48]}
    options |= {"compilation_config": graphs, "max_num_batched_tokens": 48, "max_loras": 2}
    llm = graphed(model, enable_lora_embedding_modules=True, max_lora_rank=8, **options)
    adapters = [tiny_adapter(model, target_modules=targets), None, tiny_adapter(model, seed=1)]
    check_adapters(llm, [random_prompt(length) for length in (5, 20, 110)], adapters, greedy(4))


def test_each_draft_row_gets_its_own_head(tmp_path):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    drafts["prompt_lookup_max"] = 2
    options = {"speculative_config": drafts, "max_loras": 2, "disable_log_stats": False}
    llm = graphed(enable_lora_embedding_modules=True, max_lora_rank=8, **options)
    adapters = [None, tiny_adapter(target_modules=EVERYTHING), tiny_adapter()]
    every_token = list(range(2, VOCAB))  # so that whatever is sampled has a draft
    check_adapters(llm, [every_token, every_token[::-1], every_token], adapters, greedy(8))
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    assert metrics["vllm:spec_decode_num_draft_tokens"].value > 0
    (failed,) = generate(llm, [every_token], greedy(), lora_request=request_for(tmp_path))
    assert failed.outputs[0].finish_reason == "error"


def test_a_quantized_base():
    model = tiny_model(tie_word_embeddings=True)
    options = {"quantization": "w8a16", "dtype": "float16", "max_loras": 1}
    llm = graphed(model, enable_lora_embedding_modules=True, **options)
    adapter, prompts = tiny_adapter(model, target_modules=EVERYTHING), [random_prompt(30)] * 2
    tuned, plain = generate(llm, prompts, greedy(), lora_request=[adapter, None])
    rounding = worst_error(model, plain)  # what int8 costs without any adapter
    assert (
        worst_error(adapted(model, adapter), tuned) < 3 * rounding < worst_error(model, tuned) / 3
    )


@emulated
def test_launches_and_uploads_do_not_grow(monkeypatch):
    llm, sends, send = graphed(), [], Transfer.send
    monkeypatch.setattr(Transfer, "send", lambda transfer: sends.append(send(transfer)))
    products = []
    for adapters in ([None] * 4, assortment()[:1], assortment()[:4]):
        sends.clear()
        with ops.count_calls() as calls:
            generate(llm, [random_prompt(9)] * len(adapters), greedy(5), lora_request=adapters)
        products.append(
            calls["linear"] + calls["add_linear"] - 5
        )  # the head runs outside the graph
        assert len(sends) == 5
    # One eager pass over the prompt: 4 fused layers with 7 parts, twice over.
    assert products == [2 * 4, 2 * (4 + 4 + 7), 2 * (4 + 4 + 7)]


def test_a_lone_request_moves_to_the_narrow_bank():
    llm, adapters = graphed(), [tiny_adapter(seed=seed, r=16) for seed in (7, 8)]
    params = [greedy(2), greedy(PATIENCE + 6)]
    check_adapters(llm, [random_prompt(5)] * 2, adapters, params)
    narrow, wide = worker(llm).runner.router.banks
    assert (narrow.width, wide.width) == (16, 64)
    assert list(narrow.seats) == [worker(llm).library.loaded[adapters[1].adapter_id]]


@emulated
def test_the_prefix_cache_keeps_adapters_apart():
    prompt = random_prompt(140, seed=5)
    adapters = [None, tiny_adapter(), assortment()[0]]
    outputs = [check_adapters(graphed(), [prompt], [a], greedy(1))[0] for a in adapters * 2]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 128, 128, 128]


@both_engines
def test_new_weights_at_an_old_path_never_meet_old_blocks(start, tmp_path):
    llm, prompt = start(), random_prompt(140, seed=6)
    old, new = tiny_adapter(), assortment()[0]
    lora = request_for(copy_of(old, tmp_path))
    generate(llm, [prompt], greedy(1), lora_request=lora)
    llm.llm_engine.add_request("bystander", {"prompt_token_ids": prompt}, greedy(12))
    llm.llm_engine.step(), llm.llm_engine.step()

    copy_of(new, tmp_path)
    llm.llm_engine.add_lora(LoRARequest(lora.name, lora.adapter_id, lora.path, load_inplace=True))
    llm.llm_engine.add_request("after", {"prompt_token_ids": prompt}, greedy(4), lora_request=lora)
    outputs = finish(llm)
    assert agrees(llm, outputs["after"], new)
    assert agrees(llm, outputs["bystander"], None)
    assert len(outputs["bystander"].outputs[0].token_ids) == 12


def test_new_weights_while_a_streaming_session_holds_blocks(tmp_path):
    llm, prompt = eager(), random_prompt(140, seed=8)
    core, lora = llm.llm_engine, request_for(copy_of(tiny_adapter(), tmp_path))
    generate(llm, [prompt], greedy(1), lora_request=lora)
    tokens = {"type": "token", "prompt_token_ids": prompt[:5]}
    session = core.input_processor.process_inputs(
        "session", tokens, greedy(1), ("generate",), resumable=True
    )
    core.engine_core.add_request(session)
    core.step()
    assert core.engine_core.engine_core.scheduler.num_waiting_for_streaming_input == 1

    copy_of(assortment()[0], tmp_path)
    core.add_lora(LoRARequest(lora.name, lora.adapter_id, lora.path, load_inplace=True))
    (output,) = generate(llm, [prompt], greedy(2), lora_request=lora)
    core.engine_core.abort_requests(["session"])
    assert agrees(llm, output, assortment()[0])


def test_a_running_request_keeps_its_weights_when_they_are_replaced():
    llm, prompt = graphed(dtype="float16", max_loras=1), {"prompt_token_ids": random_prompt(9)}
    old, new = (tiny_adapter(seed=seed, r=16) for seed in (7, 8))
    first = request_for(old.path)
    llm.llm_engine.add_request("old", prompt, greedy(12), lora_request=first)
    llm.llm_engine.step(), llm.llm_engine.step()
    second = LoRARequest(first.name, first.adapter_id, new.path, load_inplace=True)
    llm.llm_engine.add_request("new", prompt, greedy(4), lora_request=second)
    outputs = finish(llm)
    assert agrees(llm, outputs["old"], old) and agrees(llm, outputs["new"], new)


def test_adding_pinning_and_removing():
    core = graphed().llm_engine
    first, *others = [request_for(tiny_adapter().path) for _ in range(6)]
    assert core.add_lora(first) and core.pin_lora(first.adapter_id)
    assert all(core.add_lora(other) for other in others)
    assert core.list_loras() == {lora.adapter_id for lora in (first, *others[-3:])}
    assert core.remove_lora(first.adapter_id) and not core.remove_lora(first.adapter_id)


@emulated
@both_engines
def test_files_that_vanish_after_eviction(start, tmp_path):
    llm, prompt = start(), random_prompt(260, seed=7)
    lora = request_for(copy_of(tiny_adapter(), tmp_path / "adapter"))
    assert llm.llm_engine.add_lora(lora)
    shutil.rmtree(lora.path)
    (output,) = generate(llm, [prompt[:9]], greedy(2), lora_request=lora)
    assert agrees(llm, output, tiny_adapter())

    for _ in range(4):
        llm.llm_engine.add_lora(request_for(tiny_adapter().path))
    prompts = [prompt, prompt, prompt[:9]]
    *failed, plain = generate(llm, prompts, greedy(3), lora_request=[lora, lora, None])
    for (answer,) in (output.outputs for output in failed):
        assert (answer.finish_reason, answer.text, list(answer.token_ids)) == ("error", "", [])
        assert "No adapter found" in answer.stop_reason
    assert agrees(llm, plain, None)

    copy_of(tiny_adapter(), lora.path)  # what the failures computed must not be found in the cache
    (output,) = generate(llm, [prompt], greedy(2), lora_request=lora)
    assert output.num_cached_tokens == 0 and agrees(llm, output, tiny_adapter())


def setting(**changes):
    def change(folder):
        settings = json.loads((folder / SETTINGS).read_text())
        (folder / SETTINGS).write_text(json.dumps(settings | changes))

    return change


def tensors(change):
    return lambda folder: save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def truncate(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-9])


def replaced_by(model=None, **config):
    return lambda folder: copy_of(tiny_adapter(tiny_model(**model or {}), **config), folder)


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def pickled_code(folder):
    (folder / WEIGHTS).unlink()
    torch.save({"weight": LeavesAMark(folder / "mark")}, folder / "adapter_model.bin")


DAMAGE = {
    "No adapter found": shutil.rmtree,
    "has none of": lambda folder: (folder / WEIGHTS).unlink(),
    "is truncated": truncate(WEIGHTS),
    "is not JSON": truncate(SETTINGS),
    "more than tensors": pickled_code,
    "holds no LoRA weights": tensors(lambda saved: {}),
    "only one of its two": tensors(lambda saved: dict(list(saved.items())[1:])),
    "holds NaN": tensors(lambda saved: {name: t * torch.nan for name, t in saved.items()}),
    "at rank 4 needs": setting(r=4),
    "peft_type is IA3": setting(peft_type="IA3"),
    "PiSSA": setting(init_lora_weights="pissa"),
    "aLoRA": setting(alora_invocation_tokens=[5]),
    "greater than max_lora_rank": replaced_by(r=17),
    "DoRA": replaced_by(use_dora=True),
    "modules_to_save": replaced_by(modules_to_save=["norm"]),
    "trainable_token_indices": replaced_by(trainable_token_indices=[5]),
    "has shapes": replaced_by({"intermediate_size": 192}),
    "which this model does not have": replaced_by({"num_hidden_layers": 3}),
    "--enable-lora-embedding-modules": replaced_by(target_modules=EVERYTHING),
    "nor a copy of the base": replaced_by({"seed": 1}, target_modules=EVERYTHING),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_broken_adapter_fails_alone(reason, tmp_path):
    llm, folder = graphed(), copy_of(tiny_adapter(), tmp_path / "adapter")
    DAMAGE[reason](folder)
    adapters = [tiny_adapter(), request_for(folder), None]
    good, bad, plain = generate(llm, [random_prompt(6)] * 3, greedy(3), lora_request=adapters)
    (answer,) = bad.outputs
    assert (answer.finish_reason, list(answer.token_ids)) == ("error", [])
    assert reason in answer.stop_reason and adapters[1].name in answer.stop_reason
    assert agrees(llm, good, tiny_adapter()) and agrees(llm, plain, None)
    assert not (folder / "mark").exists()


def test_a_bin_file_and_settings_saved_on_windows(tmp_path):
    folder = copy_of(tiny_adapter(), tmp_path)
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    text = (folder / SETTINGS).read_text()
    (folder / SETTINGS).write_text(text, encoding="utf-8-sig", newline="\r\n")
    (output,) = generate(graphed(), [random_prompt(6)], greedy(2), lora_request=request_for(folder))
    assert agrees(graphed(), output, tiny_adapter())


def test_an_adapter_near_overflow_harms_no_neighbour(tmp_path):
    llm, folder = graphed(dtype="float16", max_loras=1), copy_of(tiny_adapter(), tmp_path)
    lopsided = lambda saved: {k: t * 2.0 ** (16 if "_A" in k else -16) for k, t in saved.items()}  # noqa: E731
    tensors(lopsided)(folder)
    check_adapters(llm, [random_prompt(30)] * 2, [request_for(folder), None], greedy(3))


def test_target_modules_restrict_what_is_accepted():
    llm = engine(enable_lora=True, lora_target_modules=["q_proj", "up_proj"], enforce_eager=True)
    check_adapters(llm, [random_prompt(6)], [assortment()[2]], greedy(2))
    with pytest.raises(ValueError, match="_proj among --lora-target-modules"):
        llm.llm_engine.add_lora(tiny_adapter())


@pytest.mark.parametrize(
    "options",
    [{"fully_sharded_loras": True}, {"lora_dtype": "float16"}, {"scheduler_cls": "my.Scheduler"}],
)
def test_options_are_refused_by_name(options):
    with pytest.raises(ValueError, match=f"{min(options)} must be"):
        EngineArgs(model=tiny_model(), enable_lora=True, **options).create_engine_config()


def test_every_option_is_honoured_or_limited():
    honoured = {"max_lora_rank", "max_loras", "max_cpu_loras", "specialize_active_lora"}
    honoured |= {"target_modules", "enable_embedding_modules"}
    paths = [path.split(".") for path, _, _ in lora_limits(graphed().llm_engine.vllm_config)]
    limited = {name for section, name in paths if section == "lora_config"}
    assert honoured | limited == {field.name for field in fields(LoRAConfig)}


def test_the_server_loads_unloads_and_outlives_bad_adapters(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    adapters = {"model": None, "fixed": tiny_adapter(), "late": assortment()[0]}
    flags = ["--enable-lora", "--max-loras", "2", "--lora-modules", f"fixed={tiny_adapter().path}"]
    with serve(tiny_model(), *flags, "--dtype", "float16", "--max-num-seqs", "4") as client:

        def manage(verb, name, **body):
            client.post(f"/{verb}_lora_adapter", cast_to=str, body={"lora_name": name, **body})

        def check(name):
            prompt, extra = random_prompt(20), {"return_token_ids": True, "ignore_eos": True}
            (choice,) = client.completions.create(
                model=name, prompt=prompt, max_tokens=5, logprobs=1, seed=1, extra_body=extra
            ).choices
            rows = logits(adapted(tiny_model(), adapters[name]), prompt + choice.token_ids)
            expected = rows.log_softmax(1)[19:][range(5), choice.token_ids].tolist()
            limit = TOLERANCE[torch.float16]
            assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=limit)

        late = copy_of(adapters["late"], tmp_path / "late")
        manage("load", "late", lora_path=str(late))
        for adapter in adapters.values():
            logits(adapted(tiny_model(), adapter), [0])  # transformers loads on one thread only
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(check, adapters))

        truncate(WEIGHTS)(late)
        with pytest.raises(openai.APIStatusError, match="is truncated"):
            manage("load", "broken", lora_path=str(late))
        with pytest.raises(openai.NotFoundError, match="No adapter found"):
            manage("load", "missing", lora_path=str(tmp_path / "missing"))
        for name in ("evicts", "both"):
            manage("load", name, lora_path=tiny_adapter().path)
        with pytest.raises(openai.BadRequestError, match="is truncated"):
            check("late")

        manage("unload", "late")
        with pytest.raises(openai.NotFoundError):
            check("late")
        check("fixed")
