# Exported from notebooks/features/03_lora_serving.md; last synced as 219c36c78245.
"""Read a PEFT adapter, and refuse it unless every tensor in it will be applied as PEFT would."""

import hashlib
import io
import json
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config.lora import LoRAConfig
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import is_pp_missing_parameter

from ascend_ref.lora.bank import Adapter
from ascend_ref.lora.layers import Site

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
VARIANTS = ("trainable_token_indices", "target_parameters", "arrow_config", "kasa_config")


def read_settings(path: Path, config: LoRAConfig) -> PEFTHelper:
    try:
        settings = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path.name} is not JSON: {error}") from error
    if (method := settings.get("peft_type", "LORA")) != "LORA":
        raise ValueError(f"its peft_type is {method}, and only LORA is supported")
    if used := [name for name in (*VARIANTS, "modules_to_save") if settings.get(name)]:
        raise ValueError(f"it uses {' and '.join(used)}, which is not supported")
    helper = PEFTHelper.from_dict(settings)
    helper.validate_legal(config)
    return helper


def read_tensors(folder: Path) -> tuple[dict[str, Tensor], bytes]:
    """The tensors, and a digest of the file that they came from."""
    path = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if path is None:
        raise ValueError(f"it has none of {', '.join(WEIGHT_FILES)}")
    content = path.read_bytes()
    try:
        if path.suffix == ".safetensors":
            tensors = safetensors.torch.load(content)
        else:
            tensors = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(f"{path.name} is truncated, or holds more than tensors") from error
    return tensors, hashlib.sha256(content).digest()


class Reader:
    def __init__(self, model: nn.Module, sites: list[Site], config: LoRAConfig) -> None:
        self.config, self.dtype = config, cast(torch.dtype, config.lora_dtype)
        self.sites = {name: site for site in sites for name in site.parts}
        self.elsewhere = partial(is_pp_missing_parameter, model=model)
        mapper: Any = getattr(model, "hf_to_vllm_mapper", None)
        self.mapper = mapper and mapper.get_rename_mapper()

    def read(self, folder: Path) -> Adapter:
        settings = read_settings(folder / "adapter_config.json", self.config)
        tensors, digest = read_tensors(folder)
        pairs: dict[tuple[str, str], dict[bool, Tensor]] = defaultdict(dict)
        for key, tensor in sorted(tensors.items()):  # safetensors gives them in a random order
            if ".lora_" in key:
                ours, is_a = parse_fine_tuned_lora_name(key, self.mapper)
                pairs[ours, parse_fine_tuned_lora_name(key)[0]][is_a] = tensor
            else:
                self.check_unchanged(key, tensor)
        if not pairs:
            raise ValueError("it holds no LoRA weights")

        scales = {theirs: settings.get_rank_and_scaling(theirs) for _, theirs in pairs}
        factors = {
            ours: self.factors(ours, pair, *scales[theirs])
            for (ours, theirs), pair in pairs.items()
            if not self.elsewhere(f"{ours}.")  # another stage of the pipeline checks its own layers
        }
        digest = hashlib.sha256(digest + repr(sorted(scales.items())).encode()).digest()
        rank = max(rank for rank, _ in scales.values())
        if envs.VLLM_BATCH_INVARIANT:  # products add in pairs, so a seat starts at an even column
            rank += rank % 2
        return Adapter(digest, rank, factors)

    def check_unchanged(self, key: str, saved: Tensor) -> None:
        module = key.removesuffix(".weight").removesuffix(".base_layer")
        name, _ = parse_fine_tuned_lora_name(f"{module}.lora_A.weight", self.mapper)
        if self.elsewhere(f"{name}."):
            return
        site = self.sites.get(name)
        if site and isinstance(site.layer, VocabParallelEmbedding):
            words = site.inputs if site.is_table else site.parts[name]
            base = self.base_matrix(site, len(words.own))
            is_float = bool(cast(Tensor, site.layer.weight).numel())
            rounding = 1e-6 if is_float else base.abs().amax(dim=1, keepdim=True) / 127
            limit = rounding + base.abs() * torch.finfo(torch.bfloat16).eps
            fits = saved.shape == (words.size, base.shape[1])
            if fits and ((saved[words.own] - base).abs() <= limit).all():
                return
        raise ValueError(f"{key} is neither a LoRA weight nor a copy of the base model's")

    def base_matrix(self, site: Site, words: int) -> Tensor:
        layer, method = site.layer, site.layer.quant_method
        if site.is_table:
            rows = method.embedding(layer, torch.arange(words).to(layer.weight.device))
        else:
            identity = torch.eye(site.inputs.size, dtype=self.dtype).to(layer.weight.device)
            rows = method.apply(layer, identity).T
        return cast(Tensor, rows.cpu()[:words].float())

    def factors(
        self, name: str, pair: dict[bool, Tensor], rank: int, scale: float
    ) -> tuple[Tensor, Tensor]:
        """This rank's share of a module's A and B, in the model's dtype, with the scale in B."""
        site = self.sites.get(name)
        if site is None:
            raise ValueError(f"it adapts {name}, which this model does not have")
        if not site.enabled:
            remedy = "--enable-lora-embedding-modules"
            if self.config.target_modules is not None:
                remedy = f"{name.rpartition('.')[2]} among --lora-target-modules"
            raise ValueError(f"it adapts {name}, so the engine must be started with {remedy}")
        if len(pair) < 2:
            raise ValueError(f"{name} has only one of its two matrices")
        a, b = pair[True].detach().float(), pair[False].detach().float()
        found = [list(a.shape), list(b.shape)]
        needed = [[rank, site.inputs.size], [site.parts[name].size, rank]]
        if found != needed:
            raise ValueError(
                f"{name} has shapes {found}, but this model at rank {rank} needs {needed}"
            )

        size = a.norm(dim=1).clamp(min=1).log2().ceil().exp2()
        a, b = (a / size[:, None]).to(self.dtype), (b * size * scale).to(self.dtype)
        if not (a.isfinite().all() and b.isfinite().all()):
            raise ValueError(f"{name} holds NaN, or values too large for {self.dtype}")
        return a[:, site.inputs.own], b[site.parts[name].own]
