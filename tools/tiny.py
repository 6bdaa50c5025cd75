"""Tiny random models of real architectures, with dimensions that a card allows."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from vllm import LLM, ModelRegistry
from vllm.plugins import load_general_plugins

from ascend_ref.device.current import current_device

SPECIAL = ["<s>", "</s>"]
VOCAB = 300  # not a multiple of vLLM's padding, so the logits are a strided slice
PRINTABLE = 94  # the tokens from "!" to "~"
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "initializer_range": 0.08,  # large enough that a wrong key or position moves the logits
}
ENGINE = {
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 192,  # chunks end in the middle of a block
    "kv_cache_memory_bytes": 16 << 20,
}


@cache
def scratch() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="ascend-ref-tiny-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def tokenizer() -> Any:
    """One token for each byte, then some pairs of letters."""
    singles = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = [(a, b) for a in "etaoins" for b in "hrdlcu"][: VOCAB - len(singles)]
    vocab = {token: index for index, token in enumerate(singles + [a + b for a, b in pairs])}
    core = Tokenizer(models.BPE(vocab, pairs))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=SPECIAL[0], eos_token=SPECIAL[1], chat_template=template
    )


def tiny_model(
    family: str = "llama", seed: int = 0, head: str = "ForCausalLM", **changes: Any
) -> str:
    """The folder of a checkpoint, made once for each process. `family` is its `model_type`."""
    return save_model(family, seed, head, json.dumps(SHAPE | changes, sort_keys=True))


def randomize(kind: Any, config: Any, seed: int = 0) -> Any:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = kind.from_config(config)
        for weight in model.parameters():
            if weight.dim() == 1:  # norms start at one and biases at zero, which hides mistakes
                weight += 0.2 * torch.randn_like(weight)
    return model.to(torch.bfloat16)


@cache
def save_model(family: str, seed: int, head: str, shape: str) -> str:
    config = transformers.AutoConfig.for_model(family, **json.loads(shape))
    folder = tempfile.mkdtemp(prefix=family, dir=scratch())
    randomize(getattr(transformers, f"AutoModel{head}"), config, seed).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    introduce(folder)
    return folder


def random_prompt(length: int, seed: int = 0) -> list[int]:
    """Printable tokens only: a prompt that ends inside a character leaks into the output's text."""
    generator = torch.Generator().manual_seed(1000 * seed + length)
    return (len(SPECIAL) + torch.randint(PRINTABLE, (length,), generator=generator)).tolist()


def finest(on_a_card: str = "float16") -> str:
    return "float32" if torch.float32 in current_device().dtypes else on_a_card


def introduce(model: str) -> None:
    """Import the model's class here. vLLM would start a process to look at it, for 8 seconds."""
    load_general_plugins()  # type: ignore[no-untyped-call]
    for name in transformers.PretrainedConfig.get_config_dict(model)[0].get("architectures") or ():
        if name in ModelRegistry.models:
            ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


ENGINES: dict[str, LLM] = {}


def engine(model: str | None = None, **options: Any) -> LLM:
    """A small engine, shared by all who ask for the same one, in the device's finest dtype.

    It is never shut down: that would destroy the process groups of the others in this process.
    """
    options = {"model": model or tiny_model(), "dtype": finest(), **ENGINE, **options}
    key = repr(sorted(options.items()))
    if key not in ENGINES:
        introduce(options["model"])
        ENGINES[key] = LLM(**options)
    return ENGINES[key]


def worker(llm: LLM) -> Any:
    """The worker of an engine that runs in this process."""
    (wrapper,) = llm.collective_rpc(lambda wrapper: wrapper)
    return wrapper
