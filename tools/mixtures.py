"""Tiny mixtures of experts that can be judged in half precision, and quantized copies of them."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from tools import tiny

Change = Callable[[dict[str, torch.Tensor], dict[str, Any]], object]


def rewritten(model: str, change: Change) -> str:
    """A copy of a checkpoint, after `change(tensors, config)`."""
    folder = Path(tempfile.mkdtemp(dir=tiny.scratch()))
    shutil.copytree(model, folder, dirs_exist_ok=True)
    tensors = load_file(Path(model, "model.safetensors"))
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    config = json.loads((folder / "config.json").read_text())
    change(tensors, config)
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@cache
def decisive(model: str) -> str:
    """A copy whose routers never come near a tie, which rounding could break the other way.

    Each token ranks the experts in the first channels of its embedding, where no layer writes.
    A bias or a contest between groups could bring ties back, so the copy has neither.
    """

    def change(tensors: dict[str, torch.Tensor], config: dict[str, Any]) -> None:
        count = next(len(t) for name, t in tensors.items() if name.endswith(".gate.weight"))
        generator = torch.Generator().manual_seed(0)
        for name, tensor in tensors.items():
            if name.endswith("embed_tokens.weight"):
                ranks = torch.rand(len(tensor), count, generator=generator).argsort(1)
                tensor[:, :count] = (ranks - count / 2) / count
            elif name.endswith(".gate.weight"):
                tensor.copy_(4 * torch.eye(*tensor.shape))
            elif name.endswith("post_attention_layernorm.weight"):
                tensor[:count] = 1
            elif re.search(r"(o_proj|down_proj|w2)\.weight$|correction_bias$", name):
                tensor[:count] = 0
        if "n_group" in config:
            config["topk_group"] = config["n_group"]

    return rewritten(model, change)
