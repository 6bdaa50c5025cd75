"""Mixtures of experts reach the grouped operators, and agree with transformers."""

import json
import re
from functools import cache
from pathlib import Path

import peft
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from ascend_ref import ops
from ascend_ref.layers.experts import check
from tools import oracle
from tools.mixtures import decisive, rewritten
from tools.ranks import Ranks
from tools.tiny import engine, finest, random_prompt, tiny_model, worker

EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 192}
GROUPED = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
FAMILIES = {
    "qwen3-moe": ("qwen3_moe", {**EXPERTS, "num_experts": 8, "norm_topk_prob": True}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "glm4-moe-grouped-sigmoid-shared": (
        "glm4_moe",
        {**EXPERTS, **GROUPED, "n_shared_experts": 1, "first_k_dense_replace": 0},
    ),
}
QWEN, MIXTRAL, GLM = FAMILIES
GRAPHS = {"compilation_config": {"cudagraph_capture_sizes": [1, 4]}}
PROMPTS = [random_prompt(length) for length in (1, 30, 230)]
EXACT, ROUNDED = oracle.TOLERANCE[torch.float16], 0.15  # the second as for a dense W8A8 model
emulated, thorough = pytest.mark.emulated, pytest.mark.thorough


def add_bias(tensors, _):
    generator = torch.Generator().manual_seed(0)
    for name in filter(lambda name: name.endswith("correction_bias"), list(tensors)):
        tensors[name] = 0.2 * torch.randn(tensors[name].shape, generator=generator)


@cache
def mixture(name, half=False, **more):
    family, changes = FAMILIES.get(name) or (name, EXPERTS)
    model = tiny_model(family, **changes | more)
    return decisive(model) if half or finest() != "float32" else rewritten(model, add_bias)


def calls_of(llm):
    """Only the prompt's, since the three decoding steps are replayed."""
    with ops.count_calls() as calls:
        oracle.generate(llm, [random_prompt(50)], oracle.greedy(4))
    return calls


@emulated
@pytest.mark.parametrize("name", FAMILIES)
def test_family(name):
    llm = engine(mixture(name), **GRAPHS)
    oracle.check(llm, PROMPTS, oracle.greedy(6))
    calls = calls_of(llm)
    assert calls["npu_grouped_matmul"] == 4
    for operator in ("gating_top_k", "init_routing_v2", "token_unpermute"):
        assert calls[f"npu_moe_{operator}"] == 2, operator


@thorough
@pytest.mark.parametrize(
    ("name", "changes", "options"),
    [
        (QWEN, {"norm_topk_prob": False}, {"enforce_eager": True}),
        (GLM, {"norm_topk_prob": False}, {"compilation_config": {"cudagraph_mode": "PIECEWISE"}}),
        (GLM, {"half": True}, {"dtype": "bfloat16", **GRAPHS}),
        (GLM, {}, {"model_impl": "transformers", **GRAPHS}),
        ("qwen2_moe", {"num_experts": 8, "shared_expert_intermediate_size": 64}, GRAPHS),
        ("granitemoe", {"num_local_experts": 8, "attention_multiplier": 0.125, "head_dim": 64,
                        "hidden_size": 256}, GRAPHS),
    ],
)  # fmt: skip
def test_variants(name, changes, options):
    oracle.check(engine(mixture(name, **changes), **options), PROMPTS, oracle.greedy(6))


def test_what_we_would_compute_wrongly_is_refused():
    with pytest.raises(ValueError, match=r"experts with this routing.*more than two experts"):
        engine(mixture(GLM, n_group=8))
    with pytest.raises(ValueError, match=r"kernel_config\.moe_backend must be auto"):
        EngineArgs(mixture(QWEN), moe_backend="triton").create_engine_config()
    with pytest.raises(ValueError, match="load balancing is not supported"):
        EngineArgs(mixture(QWEN), enable_eplb=True).create_engine_config()


def test_each_setting_that_we_lack_is_named(monkeypatch):
    llm = engine(mixture(QWEN), **GRAPHS)
    layer = worker(llm).get_model().model.layers[0].mlp.experts.routed_experts
    monkeypatch.setattr(layer.moe_config, "activation", MoEActivation.GELU)
    monkeypatch.setattr(layer.moe_config, "has_bias", True)
    monkeypatch.setattr(layer, "swiglu_limit", 7.0)
    named = pytest.raises(ValueError, match="the gelu activation, a clamped SwiGLU, biases")
    with set_current_vllm_config(llm.llm_engine.vllm_config), named:
        check(layer)


@thorough
def test_lora_beside_experts_works_and_on_them_is_refused(tmp_path):
    def adapter(number, **targets):
        base = oracle.reference.__wrapped__(mixture(QWEN))
        model = peft.get_peft_model(base, peft.LoraConfig(r=4, init_lora_weights=False, **targets))
        model.save_pretrained(tmp_path / str(number))
        return model, LoRARequest(str(number), number, str(tmp_path / str(number)))

    llm = engine(mixture(QWEN), enable_lora=True, **GRAPHS)
    model, request = adapter(1, target_modules=["q_proj", "o_proj"])
    (output,) = oracle.generate(llm, PROMPTS[1:2], oracle.greedy(), lora_request=request)
    assert oracle.worst_error(model, output) < 1e-4 < oracle.worst_error(mixture(QWEN), output)
    _, request = adapter(2, target_modules=[], target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(Exception, match="target_parameters"):
        llm.llm_engine.add_lora(request)


def matrices(tensors):
    return [name for name in tensors if re.search(r"(_proj|\.w\d)\.weight$", name)]


def rounded(matrix, bits, group=0, shift=0):
    """Integers, scales and the matrix that they stand for, with a zero point of `shift`."""
    groups = matrix.float().split(group or matrix.shape[1], 1)
    top = 2 ** (bits - 1) - 1 - shift
    scales = torch.stack([part.abs().amax(1) / top for part in groups], 1).half().float()
    scales = scales.where(scales > 0, 1.0)
    steps = scales.repeat_interleave(group or matrix.shape[1], 1)[:, : matrix.shape[1]]
    levels = (matrix / steps).round()
    return (levels + shift).to(torch.int8), scales, levels * steps


def both(model, write):
    """The quantized checkpoint, and a float one of the same numbers for transformers."""
    restored = {}

    def quantize(tensors, config):
        for name in matrices(tensors):
            restored[name] = write(name.removesuffix(".weight"), tensors, config)

    return rewritten(model, quantize), rewritten(model, lambda t, _: t.update(restored))


@cache
def at_load(name, bits, group=0):
    model = mixture(name, half=True)
    return model, both(model, lambda n, t, _: rounded(t[f"{n}.weight"], bits, group)[2])[1]


@cache
def modelslim():
    """W8A8_DYNAMIC, but for the last layer's down projections."""

    def write(name, tensors, _):
        if re.search(r"layers\.1\..*down_proj", name):
            description[f"{name}.weight"] = "FLOAT"
            return tensors[f"{name}.weight"]
        values, scales, restored = rounded(tensors[f"{name}.weight"], 8)
        for suffix, tensor in (("", values), ("_scale", scales), ("_offset", 0 * scales)):
            tensors[f"{name}.weight{suffix}"] = tensor
            description[f"{name}.weight{suffix}"] = "W8A8_DYNAMIC"
        return restored

    description = {}
    model, reference = both(mixture(GLM, half=True), write)
    Path(model, "quant_model_description.json").write_text(json.dumps(description))
    return model, reference


@cache
def compressed(name, bits, group=0):
    """Static W8A8, or packed with zero points. The routers are not in the list to ignore."""
    weights = {"num_bits": bits, "group_size": group, "symmetric": not group}
    rule = {
        "targets": ["Linear"],
        "weights": weights | {"strategy": "group" if group else "channel"},
    }

    def write(name, tensors, config):
        values, scales, restored = rounded(tensors.pop(f"{name}.weight"), bits, group, bool(group))
        own = {"weight": values, "input_scale": torch.tensor([0.1])}
        if group:
            zeros = pack_to_int32(torch.ones_like(scales).char(), bits, packed_dim=0)
            own = {"weight_packed": pack_to_int32(values, bits), "weight_zero_point": zeros}
        tensors |= {f"{name}.{key}": t for key, t in (own | {"weight_scale": scales}).items()}
        inputs = {} if group else {"input_activations": {"num_bits": 8}}
        experts = rule | inputs | {"targets": [r"re:.*\.experts\."]}
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized" if group else "int-quantized",
            "config_groups": {"experts": experts, "rest": rule},
            "ignore": ["lm_head"],
        }
        return restored

    return both(mixture(name, half=True), write)


def error(llm, reference):
    outputs = oracle.generate(llm, PROMPTS, oracle.greedy(4))
    return max(oracle.worst_error(reference, output) for output in outputs)


SCHEMES = {  # the checkpoints, the engine's options, and the limit
    "w8a8": (lambda: at_load(QWEN, 8), {"quantization": "w8a8_dynamic"}, ROUNDED),
    "modelslim": (modelslim, {}, ROUNDED),
    "int4-partial-group": (lambda: compressed(QWEN, 4, 128), {}, EXACT),
    "w8a8-static": (lambda: compressed(MIXTRAL, 8), {}, ROUNDED),
    "int8-groups": (lambda: compressed(MIXTRAL, 8, 64), {}, ROUNDED),
    "bfloat16": (modelslim, {"dtype": "bfloat16"}, oracle.TOLERANCE[torch.bfloat16]),
    "w4a16": (lambda: at_load(GLM, 4, 32), {"quantization": "w4a16"}, ROUNDED),  # an int8 head
}


@pytest.mark.parametrize(
    ("scheme", "kinds"),
    [
        pytest.param("w8a8", {"int8"}, marks=emulated),
        ("modelslim", {"int8", "float16"}),
        ("int4-partial-group", {"int32"}),
        ("w8a8-static", {"int8"}),
        pytest.param("int8-groups", {"int8"}, marks=[thorough, emulated]),
        pytest.param("bfloat16", {"int8", "bfloat16"}, marks=[thorough, emulated]),
        pytest.param("w4a16", {"int32"}, marks=[thorough, emulated]),
    ],
)
def test_quantized(scheme, kinds):
    make, options, limit = SCHEMES[scheme]
    model, reference = make()
    llm = engine(model, **{"dtype": "float16", **GRAPHS, **options})
    assert error(llm, reference) < limit
    assert calls_of(llm)["npu_grouped_matmul"] == 4
    (stacks,) = llm.apply_model(lambda model: {p.dtype for p in model.parameters() if p.ndim == 3})
    assert stacks == {getattr(torch, kind) for kind in kinds}


@thorough
@pytest.mark.parametrize(
    ("scheme", "whole"), [("modelslim", False), ("int4-partial-group", False), ("w8a8", True)]
)
def test_quantized_on_two_ranks(scheme, whole):
    make, options, limit = SCHEMES[scheme]
    model, reference = make()
    split = {"tensor_parallel_size": 2, "enable_expert_parallel": whole}
    with Ranks(model, dtype="float16", **split, **GRAPHS, **options) as llm:
        assert error(llm, reference) < limit


@thorough
def test_quantized_experts_sleep_and_reload():
    model, reference = at_load(QWEN, 8)
    options = {"quantization": "w8a8_dynamic", "dtype": "float16", "enable_sleep_mode": True}
    llm = engine(model, **options, **GRAPHS)
    before = error(llm, reference)
    llm.sleep(level=2)
    llm.wake_up()
    llm.collective_rpc("reload_weights")
    assert error(llm, reference) == before < ROUNDED


EXPERT = "model.layers.1.mlp.experts.5.up_proj"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale": None}, "weight_scale is missing"),
        ({"bias": torch.ones(192)}, "bias is not zero"),
        pytest.param(
            {"weight_packed": None, "weight_scale": None, "weight_zero_point": None}
            | {"weight": torch.ones(192, 128)},
            "weight is float, .*quantize them alike",
            marks=thorough,
        ),
    ],
)
def test_a_faulty_expert_is_named(changes, message):
    def change(tensors, _):
        for suffix, tensor in changes.items():
            tensors.pop(f"{EXPERT}.{suffix}", None)
            tensors |= {} if tensor is None else {f"{EXPERT}.{suffix}": tensor}

    with pytest.raises(ValueError, match=rf"model\.safetensors: {EXPERT}\.{message}"):
        engine(rewritten(compressed(QWEN, 4, 128)[0], change), dtype="float16")
