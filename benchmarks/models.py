"""The models that are timed. Those with random weights are written once, to the user's cache."""

from pathlib import Path
from typing import Any

from benchmarks.peers import CACHE
from benchmarks.workloads import MODEL


def shape(hidden: int, inner: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 8192,
    }


EXPERTS = {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
DENSE = {"first_k_dense_replace": 6, "num_experts_per_tok": 6, "q_lora_rank": None}
RANDOM = {  # transformers' model type, and its settings
    "1.5b": ("llama", shape(1536, 8960, 30, 12, 2)),
    "moe": ("qwen3_moe", shape(1024, 512, 12, 16, 8) | EXPERTS),
    "mla": ("deepseek_v2", shape(2048, 4096, 6, 16, 16) | LATENT | DENSE),
    "window": ("mistral", shape(576, 1536, 30, 9, 3) | {"sliding_window": 512}),
    "images": ("qwen2_5_vl", shape(896, 4864, 12, 14, 2)),
}
TOWER = {"depth": 8, "hidden_size": 1280, "num_heads": 16, "intermediate_size": 3420}
DERIVED = ("static", "c8", "w4a8", "eagle")
FOLDERS = {name: str(CACHE / "models" / name) for name in (*RANDOM, *DERIVED)}


def provide(model: str) -> None:
    """Write this model, if it is one of ours and has not been written."""
    if model not in FOLDERS.values() or Path(model).exists():
        return
    print(f"Writing {model}", flush=True)
    from benchmarks import derived

    name, partial = Path(model).name, Path(f"{model}.partial")
    (derived.write if name in DERIVED else write_random)(name, partial)
    partial.rename(model)


def write_random(name: str, folder: Path) -> None:
    import torch
    import transformers

    family, settings = RANDOM[name]
    if family.endswith("_vl"):
        from tools.pictures import tiny_vision_model

        tiny, kind = tiny_vision_model(family), transformers.AutoModelForImageTextToText
        config = transformers.AutoConfig.from_pretrained(tiny)
        words = transformers.AutoProcessor.from_pretrained(tiny)
        layers = ["full_attention"] * settings["num_hidden_layers"]
        config.text_config.update(settings | {"layer_types": layers})
        config.vision_config.update(TOWER | {"out_hidden_size": settings["hidden_size"]})
    else:
        words = transformers.AutoTokenizer.from_pretrained(MODEL)
        kind = transformers.AutoModelForCausalLM
        config = transformers.AutoConfig.for_model(
            family, vocab_size=len(words), tie_word_embeddings=family != "deepseek_v2", **settings
        )
    transformers.set_seed(0)
    kind.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words.save_pretrained(folder)


def adapter_folders(options: dict[str, Any]) -> list[Path]:
    """An engine's random PEFT adapters, on every linear layer and with neither matrix zero."""
    model, rank = options["model"], options.get("max_lora_rank")
    numbers = range(1, options.get("max_loras", 0) + 1)
    folders = [CACHE / "adapters" / model / f"rank-{rank}-{number}" for number in numbers]
    for number, folder in enumerate(folders, 1):
        if not (folder / "adapter_config.json").exists():
            import peft  # the peers have none, so the harness comes here first
            import transformers

            transformers.set_seed(number)
            base = transformers.AutoModelForCausalLM.from_pretrained(model)
            config = peft.LoraConfig(
                r=rank, lora_alpha=1, target_modules="all-linear", init_lora_weights=False
            )
            peft.get_peft_model(base, config).save_pretrained(folder)
    return folders


def stored(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))
