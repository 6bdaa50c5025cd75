"""Tiny DeepSeek models, and one with a multi-token predictor that is often right."""

from copy import deepcopy
from functools import cache
from pathlib import Path
from shutil import copytree
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from tools import oracle
from tools.tiny import scratch, tiny_model
from tools.tiny_drafters import HIDDEN, load, norm

# The first four are the real models', since a card takes no others.
LATENT: dict[str, Any] = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "q_lora_rank": 96,
    "num_key_value_heads": 4,
    "initializer_range": 0.05,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
}
V3: dict[str, Any] = LATENT | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
    "mscale": 0.707,
    "mscale_all_dim": 1.0,
}
LAST, EXTRA = "model.layers.1.", "model.layers.2."


@cache
def with_predictor() -> str:
    """A two-layer DeepSeek-V3 whose checkpoint holds a third, as the published one does.

    The layers add little to a token's embedding, and the predictor mostly passes that on.
    """
    source = tiny_model("deepseek_v3", num_nextn_predict_layers=1, **V3)
    weights, random = dict(load(source)), torch.Generator().manual_seed(0)
    weights["model.embed_tokens.weight"] = 20 * weights["model.embed_tokens.weight"]
    for name, weight in list(weights.items()):
        if "o_proj" in name or "down_proj" in name:
            weights[name] = 0.25 * weight
        if name.startswith(LAST):
            weights[name.replace(LAST, EXTRA)] = weights[name]
    mixing = 0.15 * HIDDEN**-0.5 * torch.randn(HIDDEN, HIDDEN, generator=random)
    own = {
        "embed_tokens": weights["model.embed_tokens.weight"],
        "enorm": 1 + 0.05 * torch.randn(HIDDEN, generator=random),
        "hnorm": 1 + 0.2 * torch.randn(HIDDEN, generator=random),
        "eh_proj": torch.cat([torch.eye(HIDDEN), mixing], 1),
        "shared_head.norm": weights["model.norm.weight"] + 0.05 * mixing[0].sign(),
        "shared_head.head": weights["lm_head.weight"],
    }
    weights |= {f"{EXTRA}{name}.weight": weight for name, weight in own.items()}
    folder = copytree(source, scratch() / "deepseek-mtp")
    save_file({k: v.bfloat16() for k, v in weights.items()}, Path(folder) / "model.safetensors")
    return str(folder)


@cache
def predictor_layer() -> Any:
    """The third layer and the predictor's last norm, as a one-layer model of transformers."""
    model = deepcopy(oracle.reference(with_predictor()).model)
    del model.layers[0]  # the third layer is a copy of the second
    model.norm.weight.data = load(with_predictor())[f"{EXTRA}shared_head.norm.weight"]
    return model


@torch.no_grad()
def predictor_logits(tokens: list[int], guess: list[int]) -> Tensor:
    """The predictor's logits for each place of the guess."""
    own = {name.removeprefix(EXTRA): weight for name, weight in load(with_predictor()).items()}
    target: transformers.PreTrainedModel = oracle.reference(with_predictor()).model
    states = target(torch.tensor([tokens[:-1]])).last_hidden_state[0]
    for done in range(len(guess)):
        embedded = own["embed_tokens.weight"][tokens[1:] + guess[:done]]
        embedded[0] = 0  # as vLLM's model does
        both = norm(embedded, own["enorm.weight"]), norm(states, own["hnorm.weight"])
        joined = torch.cat(both, 1) @ own["eh_proj.weight"].T
        output = predictor_layer()(inputs_embeds=joined[None], use_cache=False).last_hidden_state
        states = torch.cat([states, output[0, -1:]])
    logits: Tensor = states[-len(guess) :] @ own["shared_head.head.weight"].T
    return logits


def regret(tokens: list[int], guess: list[int]) -> float:
    """How far the worst token of a guess falls short of the reference predictor's best."""
    logits = predictor_logits(tokens, guess)
    return (logits.amax(1) - logits[range(len(guess)), guess]).max().item()
