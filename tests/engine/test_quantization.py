"""Quantized models against transformers running the same weights, dequantized by someone else."""

import copy
import gc
import json
import shutil
import weakref

import numpy as np
import peft
import pytest
import torch
import transformers
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file, save_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ascend_ref import ops
from ascend_ref.quantization.schemes import Product
from ascend_ref.quantization.weights import Weight
from tests.fixtures.make import HERE, PROMPT, SOURCE
from tools import adapters, oracle, tiny, tiny_drafters

WEIGHTS = "model.safetensors"
GRAPHS = {"cudagraph_capture_sizes": [4]}
PROMPTS = [tiny.random_prompt(length) for length in (1, 30, 250)]  # the last comes in two chunks
EXACT = oracle.TOLERANCE[torch.float16]
ROUNDED = 0.08  # 8-bit activations or keys, in a model whose logprobs span about 4


def engine(checkpoint, **options):
    options = {"tokenizer": SOURCE, "dtype": "float16", "compilation_config": GRAPHS, **options}
    return tiny.engine(str(HERE / checkpoint), **options)


def error(llm, reference):
    outputs = oracle.generate(llm, PROMPTS, oracle.greedy(4, prompt_logprobs=2))
    return max(oracle.worst_error(reference, output) for output in outputs)


def products(llm):
    """The calls of each kind of product in one eager step: int8, weight-only and float."""
    with ops.count_calls() as calls:
        oracle.generate(llm, [tiny.random_prompt(9)], oracle.greedy(1))
    return calls["npu_quant_matmul"], calls["npu_weight_quant_batchmatmul"], calls["linear"]


def edited(fixture, folder, change):
    """A copy of a fixture, after `change(tensors, config, description)`."""
    shutil.copytree(HERE / fixture, folder, dirs_exist_ok=True)
    (shard,) = folder.glob("*.safetensors")
    files = [folder / "config.json", folder / "quant_model_description.json"]
    contents = [json.loads(file.read_text()) if file.exists() else None for file in files]
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    change(tensors, *contents)
    save_file({k: v.contiguous() for k, v in tensors.items()}, shard, {"format": "pt"})
    for file, content in zip(files, contents, strict=True):
        if content is not None:
            file.write_text(json.dumps(content))
    return folder


def snapped(x, scale, offset):
    return ((x / scale + offset).round().clamp(-128, 127) - offset) * scale


def int8_attention(layer, query, *history, **options):
    key, value = (snapped(x, *pair) for x, pair in zip(history, layer.rounding, strict=False))
    return sdpa_attention_forward(layer, query, key, value, None, **options)


transformers.AttentionInterface.register("int8", int8_attention)


def dequantized(fixture):
    """The float model with msModelSlim's weights, restored by the formulas in its source."""
    model = copy.deepcopy(oracle.reference(SOURCE))
    tensors = load_file(next((HERE / fixture).glob("*.safetensors")))
    for name, layer in model.named_modules():
        if f"{name}.k_proj.kv_cache_scale" in tensors:
            model.config._attn_implementation = "int8"
            layer.rounding = [
                [
                    tensors[f"{name}.{x}_proj.kv_cache_{y}"].view(2, 1, 64)
                    for y in ("scale", "offset")
                ]
                for x in "kv"
            ]
        if (values := tensors.get(f"{name}.weight")) is None or values.dtype != torch.int8:
            continue
        if len(values) < layer.out_features:
            nibbles = torch.stack([values & 15, values >> 4 & 15], dim=1).flatten(0, 1)
            values = torch.where(nibbles > 7, nibbles - 16, nibbles)
        if (scale := tensors.get(f"{name}.deq_scale")) is None:
            restored = (values - tensors[f"{name}.weight_offset"]) * tensors[f"{name}.weight_scale"]
        else:
            scale = scale.int().view(torch.float32) if scale.dtype == torch.int64 else scale
            pair = tensors[f"{name}.input_scale"], tensors[f"{name}.input_offset"]
            restored = values * (scale / pair[0])[:, None]
            layer.register_forward_pre_hook(lambda _, x, pair=pair: snapped(x[0], *pair))
        # The formula is ours, so it answers to the weight that the tool was given.
        assert torch.cosine_similarity(restored, layer.weight).min() > 0.98
        layer.weight.data = restored
    return model


def decompressed(fixture):
    """transformers' model of it. It rejects packed zero points, so their own library unpacks."""
    if "a16" not in fixture:
        return str(HERE / fixture)
    settings = json.loads((HERE / fixture / "config.json").read_text())["quantization_config"]
    schemes = [QuantizationScheme(**group) for group in settings["config_groups"].values()]
    model, tensors = copy.deepcopy(oracle.reference(SOURCE)), load_file(HERE / fixture / WEIGHTS)
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            own = {key.removeprefix(f"{name}."): t for key, t in tensors.items() if name in key}
            own["weight_scale"] = own["weight_scale"].float()
            scheme = schemes[-1 if "mlp" in name else 0]
            layer.weight.data = PackedQuantizationCompressor.decompress(own, scheme)["weight"]
    return model


def emulated(*values):
    return pytest.param(*values, marks=pytest.mark.emulated)


@pytest.mark.parametrize(
    ("fixture", "limit", "calls"),
    [
        emulated("modelslim-w8a8", ROUNDED, (6, 0, 3)),  # down_proj and the head are float
        emulated("modelslim-w8a8-c8", ROUNDED, (8, 0, 1)),
        emulated("modelslim-w8a8-dynamic", ROUNDED, (8, 0, 1)),
        emulated("modelslim-w8a16", EXACT, (0, 8, 1)),
        ("modelslim-w4a8", EXACT, (0, 8, 1)),
    ],
)
def test_modelslim(fixture, limit, calls):
    llm = engine(fixture)
    assert error(llm, dequantized(fixture)) < limit
    assert products(llm) == calls


@pytest.mark.parametrize(
    ("fixture", "limit", "calls"),
    [
        ("compressed-w8a8", ROUNDED, (8, 0, 1)),
        ("compressed-w8a16", EXACT, (0, 8, 1)),
        emulated("compressed-w4a16", EXACT, (0, 8, 1)),
        ("compressed-fp8", EXACT, (0, 8, 1)),
    ],
)
def test_compressed_tensors(fixture, limit, calls):
    llm = engine(fixture)
    assert error(llm, decompressed(fixture)) < limit
    assert products(llm) == calls


@pytest.mark.parametrize("fixture", ["awq", emulated("gptq-4bit"), "gptq-8bit"])
def test_awq_and_gptq_agree_with_the_tools_that_made_them(fixture):
    expected = torch.from_numpy(np.load(HERE / fixture / "logits.npy")).float().log_softmax(1)
    params = oracle.greedy(1, prompt_logprobs=10)
    for length in (4, len(PROMPT)):
        (output,) = oracle.generate(engine(fixture), [PROMPT[:length]], params)
        for entries, row in zip(output.prompt_logprobs[1:], expected, strict=False):
            assert max(abs(entry.logprob - row[token]) for token, entry in entries.items()) < EXACT


@pytest.mark.emulated
def test_activation_order_in_graphs():
    eager = engine("gptq-4bit", enforce_eager=True)
    ours, theirs = (
        oracle.generate(llm, PROMPTS[:2], oracle.greedy()) for llm in (engine("gptq-4bit"), eager)
    )
    for a, b in zip(ours, theirs, strict=True):
        assert a.outputs[0].cumulative_logprob == pytest.approx(
            b.outputs[0].cumulative_logprob, abs=EXACT
        )


def test_the_fixtures_hold_what_symmetric_checkpoints_hide():
    def nonzero(fixture, suffix):
        tensors = load_file(next((HERE / fixture).glob("*.safetensors")))
        return [tensor for name, tensor in tensors.items() if suffix in name and tensor.any()]

    assert nonzero("modelslim-w8a8", "input_offset") and nonzero("modelslim-w8a8", "proj.bias")
    assert nonzero("modelslim-w8a16", "weight_offset")
    assert nonzero("modelslim-w8a8-c8", "kv_cache_offset")
    assert nonzero("modelslim-w8a8-c8", "deq_scale")[0].dtype == torch.int64
    assert nonzero("compressed-w8a8", "input_zero_point")
    assert all((order.diff() < 0).any() for order in nonzero("gptq-4bit", "g_idx"))


@pytest.mark.parametrize("fixture", ["modelslim-w8a8-c8", emulated("compressed-w4a16")])
def test_bfloat16(fixture):
    reference = dequantized(fixture) if "modelslim" in fixture else decompressed(fixture)
    assert error(engine(fixture, dtype="bfloat16"), reference) < ROUNDED


def test_fp8_in_blocks_as_deepseek_and_qwen_publish_it(tmp_path):
    def rename(tensors, config, _):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            scale, weight = tensors.pop(name), name.removesuffix("_scale")
            if "mlp" in name:
                tensors[f"{name}_inv"] = scale.float()
            else:
                tensors[weight] = tensors[weight].float() * scale
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}

    llm = engine(edited("compressed-fp8", tmp_path, rename))
    assert error(llm, str(HERE / "compressed-fp8")) < EXACT
    assert products(llm) == (0, 4, 5)


def shift_a_norm(tensors, config, description):
    """Shift a norm's output and take the shift out in the next biases: the model is the same."""
    config["mlp_bias"] = False  # so that the model has no room for these either
    amount, layer = torch.linspace(-1, 1, 64), "model.layers.1"
    tensors[f"{layer}.post_attention_layernorm.bias"] = amount
    description[f"{layer}.post_attention_layernorm.bias"] = "FLOAT"
    reference = dequantized("modelslim-w8a16")
    for name in (f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"):
        tensors[f"{name}.bias"] -= reference.get_submodule(name).weight.data @ amount


def test_biases_that_the_architecture_lacks(tmp_path):
    llm = engine(edited("modelslim-w8a16", tmp_path, shift_a_norm))
    assert error(llm, dequantized("modelslim-w8a16")) < EXACT


def quantize_head(tensors, config, description):
    head = tensors["lm_head.weight"].float()
    scale = head.abs().amax(1, keepdim=True) / 127
    tensors["lm_head.weight"] = (head / scale).round().to(torch.int8)
    tensors["lm_head.weight_scale"], tensors["lm_head.weight_offset"] = scale, 0 * scale
    description["lm_head.weight"] = "W8A16"
    key = "model.layers.0.self_attn.k_proj"  # twice the step, and the same function
    bias = tensors[f"{key}.bias"] / (2 * tensors[f"{key}.deq_scale"])
    tensors[f"{key}.quant_bias"] = bias.round().int()
    for suffix, factor in (("input_scale", 2), ("deq_scale", 2), ("input_offset", 0)):
        tensors[f"{key}.{suffix}"] *= factor


def test_a_quantized_head_and_shards_with_their_own_input_scales(tmp_path):
    llm = engine(edited("modelslim-w8a8", tmp_path, quantize_head))
    assert error(llm, dequantized("modelslim-w8a8")) < ROUNDED
    assert products(llm) == (8, 1, 2)


def rounded_model(folder, bits, group):
    """transformers' model, each matrix rounded as the manual says."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            top, size = (127, 0) if name == "lm_head" else (2 ** (bits - 1) - 1, group)
            rows = layer.weight.data.view(-1, size or layer.in_features)
            step = (rows.abs().amax(1, keepdim=True) / top).half().float()
            rows.copy_((rows / step).round() * step)
    return model


@pytest.mark.parametrize(
    ("family", "tied", "option", "bits", "group", "limit", "calls"),
    [
        emulated("llama", True, "w8a8_dynamic", 8, 0, 0.15, (9, 0, 2)),  # two rotations
        ("qwen2", False, "w8a16", 8, 0, EXACT, (0, 9, 0)),
        ("qwen3", True, "w4a16", 4, 32, EXACT, (0, 9, 0)),
        ("phi3", False, "w8a16", 8, 0, EXACT, (0, 9, 0)),  # fused on disk
    ],
)
def test_at_load(family, tied, option, bits, group, limit, calls):
    folder = tiny.tiny_model(family, tie_word_embeddings=tied, pad_token_id=None)
    llm, reference = engine(folder, quantization=option), rounded_model(folder, bits, group)
    assert error(llm, reference) < limit
    assert products(llm) == calls
    matrices = [p for p in tiny.worker(llm).get_model().parameters() if p.ndim == 2]
    assert sum(p.is_floating_point() for p in matrices) == (not tied)  # an untied embedding table
    body = sum(p.numel() for p in reference.model.layers.parameters() if p.ndim == 2)
    table = 320 * 128  # vLLM pads the vocabulary
    assert sum(p.nbytes for p in matrices) == body * bits // 8 + table * (1 if tied else 3)


def test_a_tied_table_wider_than_one_product():
    folder = tiny.tiny_model(tie_word_embeddings=True, vocab_size=66_000, num_hidden_layers=1)
    llm = engine(folder, quantization="w8a16")
    (output,) = oracle.generate(llm, [[5, 65_279, 65_280, 65_999]], oracle.greedy(detokenize=False))
    assert oracle.worst_error(rounded_model(folder, 8, 0), output) < EXACT


@pytest.mark.parametrize("inputs", ["half", "dynamic", "static"])
def test_a_product_keeps_nothing_of_its_weight(inputs):
    values = torch.ones(64, 64, dtype=torch.int8)
    weight = Weight(values, torch.ones(64, 1), torch.zeros(64, 1), inputs=inputs)
    storage = weakref.ref(values.untyped_storage())
    product = Product([weight], torch.float16, torch.device("cpu"))
    del values, weight
    gc.collect()
    assert storage() is None
    assert product(torch.ones(1, 2, 64).half()).tolist() == [[[64.0] * 64] * 2]


def test_an_int8_cache_holds_twice_the_tokens():
    int8, half = engine("modelslim-w8a8-c8"), engine("modelslim-w8a8-c8", kv_cache_dtype="float16")
    int8, half = (tiny.worker(llm).attention[0].keys for llm in (int8, half))
    assert (int8.dtype, half.dtype) == (torch.int8, torch.float16)
    assert len(int8) == 2 * len(half) and int8.nbytes == half.nbytes


@pytest.mark.parametrize("mode", ["NONE", emulated("FULL"), "PIECEWISE"])
def test_an_int8_cache_in_every_graph_mode(mode):
    graphs = {"cudagraph_mode": mode, "cudagraph_capture_sizes": [4, 160]}
    llm = engine("modelslim-w8a8-c8", compilation_config=graphs)
    assert error(llm, dequantized("modelslim-w8a8-c8")) < ROUNDED


@pytest.mark.emulated
def test_under_lora():
    adapter, plain = adapters.tiny_adapter(SOURCE), dequantized("modelslim-w8a16")
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(plain), adapter.lora_path)
    llm = engine("modelslim-w8a16", enable_lora=True)
    first, second = oracle.generate(llm, PROMPTS[:2], oracle.greedy(), lora_request=[adapter, None])
    assert oracle.worst_error(adapted, first) < EXACT < oracle.worst_error(plain, first)
    assert oracle.worst_error(plain, second) < EXACT


def speculate(checkpoint, options=None, **drafter):
    """An output, and the number of drafts that were accepted for it."""
    drafter |= {"num_speculative_tokens": 3, "num_speculative_tokens_per_batch_size": [(1, 8, 3)]}
    llm = engine(checkpoint, speculative_config=drafter, disable_log_stats=False, **options or {})
    outputs = oracle.generate(llm, PROMPTS[1:2], oracle.greedy(24))
    (accepted,) = (m for m in llm.get_metrics() if m.name == "vllm:spec_decode_num_accepted_tokens")
    return outputs[0], accepted.value


@pytest.mark.parametrize("drafter", [emulated("float"), "modelslim-w8a8-c8"])
def test_an_int8_cache_under_speculation(drafter):
    output, accepted = speculate(
        "modelslim-w8a8-c8", method="draft_model", model=str(HERE / drafter)
    )
    assert oracle.worst_error(dequantized("modelslim-w8a8-c8"), output) < ROUNDED
    assert accepted > 8


def test_eagle_shares_a_head_that_was_quantized_at_load():
    target, head = tiny_drafters.target(), tiny_drafters.drafter("eagle")
    output, accepted = speculate(target, {"quantization": "w8a16"}, method="eagle", model=head)
    assert oracle.worst_error(rounded_model(target, 8, 0), output) < EXACT
    assert accepted > 0
