"""A tiny target, drafters that often agree with it, and each drafter in plain PyTorch.

A random drafter is never right. So the target's first layer does most of its work, and each
drafter imitates that layer. The checkpoints are laid out as the published ones are.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from tools import oracle
from tools.tiny import SHAPE, VOCAB, scratch, tiny_model, tokenizer

Weights = dict[str, Tensor]
HIDDEN, HEAD, TAPS = 128, 64, [1, 2, 3]
COMMON = torch.arange(VOCAB)[torch.arange(VOCAB) % 10 != 3]  # EAGLE-3's own vocabulary


def save(name: str, weights: Weights, **changes: Any) -> str:
    folder = scratch() / name
    settings: dict[str, Any] = {"architectures": ["LlamaForCausalLM"], **SHAPE, **changes}
    transformers.AutoConfig.for_model("llama", **settings).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    stored = {k: v.bfloat16() if v.is_floating_point() else v for k, v in weights.items()}
    save_file({k: v.contiguous() for k, v in stored.items()}, folder / "model.safetensors")
    return str(folder)


@cache
def load(folder: str) -> Weights:
    weights = load_file(Path(folder) / "model.safetensors")
    return {k: v.float() if v.is_floating_point() else v for k, v in weights.items()}


@cache
def target() -> str:
    weights = dict(load(tiny_model(num_hidden_layers=4)))
    weights["model.embed_tokens.weight"] = 12 * weights["model.embed_tokens.weight"]
    for name, weight in weights.items():
        if "o_proj" in name or "down_proj" in name:
            weights[name] = weight * (0.5 if "layers.0." in name else 0.12)
    return save("target", weights, num_hidden_layers=4)


@cache
def drafter(method: str) -> str:
    """The folder of a `draft_model`, `eagle` or `eagle3` checkpoint for `target()`."""
    whole = load(target())
    first = {k.removeprefix("model.layers.0."): v for k, v in whole.items() if "layers.0." in k}
    random, same = torch.Generator().manual_seed(0), torch.eye(HIDDEN)

    def noise(rows: int, columns: int, size: float) -> Tensor:
        return torch.randn(rows, columns, generator=random).mul(size * columns**-0.5)

    if method == "draft_model":  # twice the KV heads, so that its blocks are of another size
        for name in ("self_attn.k_proj.weight", "self_attn.v_proj.weight"):
            first[name] = first[name].view(2, HEAD, -1).repeat_interleave(2, 0).flatten(0, 1)
        weights = {k: v for k, v in whole.items() if "layers" not in k}
        weights |= {f"model.layers.0.{name}": weight for name, weight in first.items()}
        return save(method, weights, num_hidden_layers=1, num_key_value_heads=4)

    if method == "eagle":
        del first["input_layernorm.weight"]
        weights = {f"layers.0.{name}": weight for name, weight in first.items()}
        weights["fc.weight"] = torch.cat([same, noise(HIDDEN, HIDDEN, 0.15)], dim=1)
        weights["embed_tokens.weight"] = whole["model.embed_tokens.weight"]
        return save(method, weights, num_hidden_layers=1)

    # A token reaches EAGLE-3's stream only through attention, so two heads look at themselves.
    token = torch.cat([same, noise(HIDDEN, HIDDEN, 0.1)], dim=1)
    queries, outputs = noise(4 * HEAD, 2 * HIDDEN, 1), noise(HIDDEN, 4 * HEAD, 0.3)
    queries.view(2, 2, HEAD, -1)[:, 0] = 2 * token.view(2, HEAD, -1)
    outputs.view(HIDDEN, 2, 2, HEAD)[:, :, 0] = same.view(HIDDEN, 2, HEAD)
    attention = {"q": queries, "k": token, "v": token, "o": outputs}
    first |= {f"self_attn.{name}_proj.weight": weight for name, weight in attention.items()}
    first["hidden_norm.weight"] = first["input_layernorm.weight"]
    first["input_layernorm.weight"] = 1 + noise(1, HIDDEN, 0.5)[0]
    weights = {f"midlayer.{name}": weight for name, weight in first.items()} | {
        "fc.weight": noise(HIDDEN, len(TAPS) * HIDDEN, 0.15),
        "norm.weight": whole["model.norm.weight"],
        "lm_head.weight": whole["lm_head.weight"][COMMON],
        "d2t": COMMON - torch.arange(len(COMMON)),
        "t2d": torch.isin(torch.arange(VOCAB), COMMON),
    }
    shape = {"draft_vocab_size": len(COMMON), "eagle_aux_hidden_state_layer_ids": TAPS}
    return save(
        method, weights, num_hidden_layers=1, architectures=["LlamaForCausalLMEagle3"], **shape
    )


def norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, (HIDDEN,), weight, 1e-6)


def layer(weights: Weights, x: Tensor, residual: Tensor) -> Tensor:
    """A Llama layer after its first norm, over a whole sequence."""
    q, k, v = (
        (x @ weights[f"self_attn.{name}_proj"].T).view(len(x), -1, HEAD).transpose(0, 1)
        for name in "qkv"
    )
    angles = torch.arange(len(x))[:, None] * 1e4 ** -(torch.arange(0, HEAD, 2) / HEAD)
    cos, sin = angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)
    q, k = (t * cos + torch.cat([-t[..., 32:], t[..., :32]], -1) * sin for t in (q, k))
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    residual = residual + mixed.transpose(0, 1).flatten(1) @ weights["self_attn.o_proj"].T
    x = norm(residual, weights["post_attention_layernorm"])
    x = functional.silu(x @ weights["mlp.gate_proj"].T) * (x @ weights["mlp.up_proj"].T)
    return residual + x @ weights["mlp.down_proj"].T


@torch.no_grad()
def eagle_logits(method: str, tokens: list[int], guess: list[int]) -> Tensor:
    """The head's logits for each place of the guess, over the target's vocabulary."""
    whole = load(target())
    weights = {
        name.removeprefix("midlayer.").removeprefix("layers.0.").removesuffix(".weight"): weight
        for name, weight in load(drafter(method)).items()
    }
    model = oracle.reference(target()).model
    taps = [x[0] for x in model(torch.tensor([tokens[:-1]]), output_hidden_states=True)[-1]]
    third = method == "eagle3"
    states = torch.cat([taps[i] for i in TAPS], 1) @ weights["fc"].T if third else taps[-1]
    for done in range(len(guess)):
        embedded = whole["model.embed_tokens.weight"][tokens[1:] + guess[:done]]
        if third:
            x = norm(embedded, weights["input_layernorm"]), norm(states, weights["hidden_norm"])
            output = layer(weights, torch.cat(x, 1), states)
        else:
            joined = torch.cat([embedded, states], 1) @ weights["fc"].T
            output = layer(weights, joined, joined)
        states = torch.cat([states, output[-1:]])
    states = states[-len(guess) :]
    if not third:
        return states @ whole["lm_head.weight"].T
    logits = torch.full((len(guess), VOCAB), -torch.inf)
    logits[:, weights["t2d"]] = norm(states, weights["norm"]) @ weights["lm_head"].T
    return logits


def regret(method: str, tokens: list[int], guess: list[int]) -> float:
    """How far the worst token of a guess falls short of the reference drafter's best."""
    if method == "draft_model":
        logits = oracle.logits(drafter(method), tokens + guess[:-1])[-len(guess) :]
    else:
        logits = eagle_logits(method, tokens, guess)
    return (logits.amax(1) - logits[range(len(guess)), guess]).max().item()
