"""The tiny checkpoints that real quantizers made, opened by hand for the chapters' examples."""

import json
from typing import Any

import torch
from safetensors.torch import load_file

from ascend_ref.quantization.stored import Stored
from tools.cells import ROOT

FIXTURES, LAYER = ROOT / "tests/fixtures", "model.layers.0.self_attn.q_proj"


def stored_in(fixture: str) -> Stored:
    """The same projection of each. All were made from the fixture `float`."""
    (file,) = (FIXTURES / fixture).glob("*.safetensors")
    ours = {k.removeprefix(f"{LAYER}."): v for k, v in load_file(file).items() if LAYER in k}
    return Stored(LAYER, outputs=256, inputs=64, dtype=torch.float16, tensors=ours)


def settings_of(fixture: str) -> Any:
    return json.loads((FIXTURES / fixture / "config.json").read_text())["quantization_config"]


def show(stored: Stored) -> None:
    for suffix, tensor in sorted(stored.tensors.items()):
        print(f"{suffix:<18} {str(tensor.dtype).removeprefix('torch.'):<14} {list(tensor.shape)}")
