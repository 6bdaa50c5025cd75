"""Checkpoints derived from the benchmark's model, in formats that need training or calibration.

They have the shapes and types of real ones, and so their speed. Their answers are no use.
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from benchmarks.workloads import MODEL

STEP = 0.125  # of an activation or a key. A real checkpoint has measured each layer's own


def static(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    scale = weight.abs().amax(1) / 127
    return {
        "weight": (weight / scale[:, None]).round().char(),
        "deq_scale": scale * STEP,
        "quant_bias": torch.zeros(len(weight), dtype=torch.int32),
        "input_scale": torch.tensor([STEP]),
        "input_offset": torch.zeros(1),
    }


def four_bits(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    scale = weight.abs().amax(1, keepdim=True) / 7
    values = (weight / scale).round().char()
    pairs = values[::2] & 15 | values[1::2] << 4
    return {"weight": pairs, "weight_scale": scale, "weight_offset": torch.zeros_like(scale)}


def write(kind: str, folder: Path) -> None:
    """`eagle` is an untrained head. `static`, `c8` and `w4a8` are in msModelSlim's format."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    config, tensors = model.config, dict(model.named_parameters())
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "eagle":
        config.num_hidden_layers = 1
        tensors = {n.removeprefix("model."): t for n, t in tensors.items() if "layers.0." in n}
        del tensors["layers.0.input_layernorm.weight"]
        tensors["fc.weight"] = torch.eye(config.hidden_size).repeat(1, 2).bfloat16()
    else:
        scheme, rounded = ("W4A8_DYNAMIC", four_bits) if kind == "w4a8" else ("W8A8", static)
        description = dict.fromkeys(tensors, "FLOAT")
        for layer in [name.removesuffix(".weight") for name in tensors if "_proj" in name]:
            parts = rounded(tensors[f"{layer}.weight"].detach().float())
            if kind == "c8" and layer.endswith(("k_proj", "v_proj")):
                ones = torch.ones(len(parts["weight"]))
                parts |= {"kv_cache_scale": STEP * ones, "kv_cache_offset": 0 * ones}
            for suffix, tensor in parts.items():
                tensors[f"{layer}.{suffix}"] = tensor
                description[f"{layer}.{suffix}"] = "C8" if "cache" in suffix else scheme
        (folder / "quant_model_description.json").write_text(json.dumps(description))
    save_file(tensors, folder / "model.safetensors")
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
