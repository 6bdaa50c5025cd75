"""A checkpoint that is damaged, or that we cannot read, stops the start and says why."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import EngineArgs

from tests.engine.test_quantization import edited, engine
from tests.fixtures.make import HERE, SOURCE

DESCRIPTION, KEY = "quant_model_description.json", "model.layers.1.self_attn.k_proj"


def configure(folder, **options):
    return EngineArgs(str(folder), tokenizer=SOURCE, **options).create_engine_config()


@pytest.mark.parametrize(
    ("fixture", "tensor", "damage", "problem"),
    [
        ("modelslim-w8a8", f"{KEY}.deq_scale", None, "is missing"),
        ("modelslim-w8a8", f"{KEY}.weight", lambda t: t[:-1], r"\[127, 64\], not \[128, 64\]"),
        ("modelslim-w8a8", f"{KEY}.input_scale", lambda t: t * torch.nan, "NaN"),
        ("modelslim-w8a8", "model.norm.weight", lambda t: t[:-1], r"of shape \[63\]"),
        ("modelslim-w8a8", "model.norm.weight", None, ""),
        ("modelslim-w8a8-c8", f"{KEY}.kv_cache_offset", None, "is missing"),
        ("modelslim-w8a16", f"{KEY}.weight", lambda t: t.half(), "float16, not torch.int8"),
        ("compressed-w4a16", f"{KEY}.weight_packed", None, "is missing"),
        ("compressed-w4a16", "model.layers.0.mlp.up_proj.weight_zero_point", None, "is missing"),
        ("awq", f"{KEY}.scales", lambda t: t[:1], "has shape"),
        ("gptq-4bit", f"{KEY}.g_idx", None, "is missing"),
        ("gptq-4bit", f"{KEY}.g_idx", lambda t: t * 0, "32 inputs in each group"),
    ],
)
def test_a_damaged_tensor(fixture, tensor, damage, problem, tmp_path):
    def change(tensors, *_):
        old = tensors.pop(tensor)
        tensors |= {tensor: damage(old)} if damage else {}

    with pytest.raises(ValueError, match=rf"{tmp_path}/\S+\.safetensors: .*{tensor}.*{problem}"):
        engine(edited(fixture, tmp_path, change))


def test_the_message_names_the_right_shard(tmp_path):
    shutil.copy(HERE / "awq/config.json", tmp_path)
    tensors = load_file(HERE / "awq/model.safetensors")
    del tensors[f"{KEY}.qzeros"]
    for shard, wanted in (("one", True), ("two", False)):
        part = {name: tensor for name, tensor in tensors.items() if ("layers.1" in name) == wanted}
        save_file(part, tmp_path / f"{shard}.safetensors")
    with pytest.raises(ValueError, match=rf"one\.safetensors: {KEY}\.qzeros is missing"):
        engine(tmp_path)


def test_a_truncated_shard(tmp_path):
    shutil.copytree(HERE / "modelslim-w8a8", tmp_path, dirs_exist_ok=True)
    (shard,) = tmp_path.glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:100_000])
    with pytest.raises(ValueError, match=f"{shard} is cut short"):
        engine(tmp_path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({f"{KEY}.weight": None}, f"{DESCRIPTION} has no entry for {KEY}.weight"),
        ({f"{KEY}.kv_cache_scale": None}, f"{DESCRIPTION} has no entry for {KEY}.kv_cache_scale"),
        ({"group_size": "32"}, f"{DESCRIPTION} has group_size '32'"),
        ({f"{KEY}.weight": "FLOAT"}, rf"safetensors: {KEY}.weight is float, .*q_proj, .* W8A8"),
        ({f"{KEY}.weight": "W4A4_FLATQUANT"}, rf"(?s){KEY}.*{DESCRIPTION}.*W4A4.*supports.*GPTQ"),
    ],
)
def test_a_wrong_description(entries, message, tmp_path):
    def change(tensors, config, description):
        for name, scheme in entries.items():
            del description[name]
            description |= {name: scheme} if scheme else {}

    with pytest.raises(ValueError, match=message):
        engine(edited("modelslim-w8a8-c8", tmp_path, change))


def test_a_bias_that_the_description_omits_is_not_dropped(tmp_path):
    def change(tensors, config, description):
        tensors["model.norm.bias"] = torch.ones_like(tensors["model.norm.weight"])

    with pytest.raises(ValueError, match=rf"model\.norm\.bias has no entry in {DESCRIPTION}"):
        engine(edited("modelslim-w8a8", tmp_path, change))


@pytest.mark.parametrize("option", [None, "ascend"])
def test_the_description_file(option, tmp_path):
    shutil.copytree(HERE / "modelslim-w8a8", tmp_path, dirs_exist_ok=True)
    file = tmp_path / DESCRIPTION
    text = file.read_text()
    entries = json.loads(text)
    for content, encoding in (
        (text, "utf-8-sig"),
        (json.dumps(entries, indent="\t", separators=(" ,", " : ")) + "\n\n", "utf-16"),
        (json.dumps(entries, separators=(",", ":"), sort_keys=True), "utf-8"),
    ):
        file.write_text(content, encoding=encoding, newline="\r\n")
        assert configure(tmp_path, quantization=option).quant_config.description == entries
    file.write_text(text[:-20])
    with pytest.raises(ValueError, match=f"{file} is not valid JSON"):
        configure(tmp_path, quantization=option)
    file.unlink()
    with pytest.raises(ValueError, match=f"{file} is missing"):
        configure(tmp_path, quantization=option)


class Toucher:
    """Makes a file if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickled_checkpoint_runs_no_code(tmp_path):
    shutil.copy(HERE / "float/config.json", tmp_path)
    torch.save({"model.norm.weight": Toucher(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(Exception, match="Weights only load failed"):
        engine(tmp_path, quantization="w8a16")
    assert not (tmp_path / "ran").exists()


def test_a_quantized_copy_in_a_subfolder_is_not_the_model(tmp_path):
    shutil.copytree(SOURCE, tmp_path, dirs_exist_ok=True)
    shutil.copytree(HERE / "modelslim-w8a8", tmp_path / "w8a8")
    assert configure(tmp_path).quant_config is None


@pytest.mark.parametrize(
    ("fixture", "settings"),
    [
        ("awq", {"quant_method": "bitsandbytes"}),
        ("awq", {"quant_method": "mxfp4"}),
        ("awq", {"version": "gemv"}),
        ("gptq-4bit", {"bits": 3}),
        ("gptq-4bit", {"checkpoint_format": "marlin"}),
        ("compressed-w4a16", {"transform_config": {"config_groups": {"u": {}}}}),
        (
            "compressed-w4a16",
            {"config_groups": {"a": {"weights": {"type": "float", "num_bits": 4}}}},
        ),
    ],
)
def test_other_formats_are_refused_with_the_list(fixture, settings, tmp_path):
    edited(fixture, tmp_path, lambda _, config, __: config["quantization_config"].update(settings))
    with pytest.raises(ValueError, match=r"(?s)cannot load .* supports:.*msModelSlim"):
        configure(tmp_path)


@pytest.mark.parametrize(
    ("fixture", "options", "message"),
    [
        ("float", {"quantization": "fp8"}, "It supports"),
        ("float", {"quantization": "awq"}, "It supports"),
        ("float", {"quantization": "fp8_per_tensor"}, "It supports"),
        ("float", {"quantization": "w8a16", "dtype": "float32"}, "float32 is not supported"),
        ("float", {"quantization": "w8a16", "load_format": "dummy"}, "load_format dummy"),
        ("modelslim-w8a8", {"quantization": "w8a16"}, "quantized already"),
        ("awq", {"quantization": "w8a16"}, "does not match"),
    ],
)
def test_options_that_cannot_be_honoured(fixture, options, message):
    with pytest.raises(ValueError, match=message):
        configure(HERE / fixture, **options)
