# Exported from notebooks/devices/07_selfcheck.md; last synced as dcc1b2242a0d.
"""A tiny random Llama through the whole engine, judged by transformers."""

import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from ascend_ref import ops
from ascend_ref.selfcheck.comparison import Row, first_line

MARGIN = 0.15  # in log-probability. A broken layer is off by 1 or more
PROMPT_LENGTHS, NEW_TOKENS = (3, 125, 200), 8  # the second crosses into a new block as it decodes


def tiny_llama(folder: str) -> Any:
    """Save a model with large weights, so that its answers depend on its context."""
    from transformers.models.llama.configuration_llama import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaForCausalLM

    sizes: dict[str, Any] = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    llama: Any = LlamaForCausalLM
    model = llama(LlamaConfig(**sizes, initializer_range=0.08)).bfloat16()
    model.save_pretrained(folder)
    return llama.from_pretrained(folder, dtype=torch.float32)


def worst_gap(reference: Any, prompt: list[int], answer: Any) -> float:
    """Feed the engine's own tokens to the reference, so that a near tie cannot derail it."""
    with torch.inference_mode():
        logits = reference(torch.tensor([prompt + list(answer.token_ids)])).logits
    expected = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    gaps = [
        abs(entry.logprob - row[token].item())
        for row, entries in zip(expected, answer.logprobs, strict=True)
        for token, entry in entries.items()
    ]
    return float(torch.tensor(gaps).nan_to_num(torch.inf).max())


def generate(folder: str, prompts: list[list[int]], eager: bool) -> tuple[list[Any], int]:
    """The engine's answers, and the number of passes in which it ran the model's Python."""
    from vllm import LLM, SamplingParams

    llm = LLM(
        folder,
        skip_tokenizer_init=True,
        enforce_eager=eager,
        use_tqdm_on_load=False,
        max_model_len=256,
        max_num_seqs=4,
        kv_cache_memory_bytes=8 << 20,
        compilation_config={} if eager else {"cudagraph_capture_sizes": [4]},  # one to spare
    )
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=5)
    try:
        with ops.count_calls() as calls:
            requests: Any = [{"prompt_token_ids": prompt} for prompt in prompts]
            outputs = llm.generate(requests, params, use_tqdm=False)
    finally:
        llm.llm_engine.engine_core.shutdown()
    return [output.outputs[0] for output in outputs], calls["embedding"]


def check_model(only: str = "") -> Iterator[Row]:
    """A row for eager execution and one for graphs, if their names contain `only`."""
    names = [name for name in ("tiny model: eager", "tiny model: graph") if only in name]
    if not names:
        return
    with tempfile.TemporaryDirectory() as folder:
        reference = tiny_llama(folder)
        prompts = [torch.randint(512, (length,)).tolist() for length in PROMPT_LENGTHS]
        for name in names:
            eager = name.endswith("eager")
            try:
                answers, passes = generate(folder, prompts, eager)
            except Exception as error:
                yield Row(name, False, first_line(error))
                continue
            gap = max(worst_gap(reference, *pair) for pair in zip(prompts, answers, strict=True))
            if not eager and passes >= NEW_TOKENS:
                yield Row(name, False, "no graph was replayed")
            else:
                yield Row(name, gap <= MARGIN, f"log-probabilities within {gap:.3f}")
