"""Judge an engine's output by feeding the same tokens to transformers, in float32."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import transformers
from vllm import LLM, RequestOutput, SamplingParams

# The largest error allowed in any one logprob.
TOLERANCE: dict[object, float] = {torch.float32: 1e-4, torch.float16: 0.03, torch.bfloat16: 0.25}


@cache
def reference(model: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def logits(model: Any, tokens: Sequence[int]) -> torch.Tensor:
    """Row i predicts token i + 1. `model` is a checkpoint's name, or a transformers model."""
    network = reference(model) if isinstance(model, str) else model
    with torch.no_grad():
        result: torch.Tensor = network(torch.tensor([list(tokens)])).logits[0].float()
    return result


def worst_error(model: Any, output: RequestOutput, greedy: bool = True) -> float:
    """The largest error in the output's logprobs, or in what its greedy tokens gave up."""
    prompt, errors = list(output.prompt_token_ids or ()), []
    for completion in output.outputs:
        assert completion.logprobs is not None, "ask for logprobs"
        assert len(completion.logprobs) == len(completion.token_ids) > 0
        expected = logits(model, [*prompt, *completion.token_ids]).log_softmax(dim=1)
        rows = expected[len(prompt) - 1 :]
        scored = list(zip(completion.logprobs, rows, strict=False))
        scored += zip(list(output.prompt_logprobs or ())[1:], expected, strict=False)
        errors += [
            abs(entry.logprob - row[token].item())
            for entries, row in scored
            for token, entry in (entries or {}).items()
        ]
        if greedy:  # two tokens may swap places if each is off by the tolerance
            pairs = zip(rows, completion.token_ids, strict=False)
            errors += [(row.max() - row[token]).item() / 2 for row, token in pairs]
    return torch.tensor(errors).max().item()  # unlike Python's max, this keeps a NaN


def greedy(max_tokens: int = 8, **options: Any) -> SamplingParams:
    settings = {"temperature": 0, "logprobs": 3, "ignore_eos": True, **options}
    return SamplingParams(max_tokens=max_tokens, **settings)


def generate(llm: LLM, prompts: Sequence[list[int]], params: Any, **options: Any) -> list[Any]:
    inputs: Any = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(inputs, params, use_tqdm=False, **options)


def check(llm: LLM, prompts: Sequence[list[int]], params: Any = None) -> list[RequestOutput]:
    """Generate greedily, and assert that every logprob agrees with transformers."""
    outputs = generate(llm, prompts, params or greedy())
    limit = TOLERANCE[llm.model_config.dtype]
    for output in outputs:
        error = worst_error(llm.model_config.model, output)
        length = len(output.prompt_token_ids)
        assert error <= limit, f"off by {error:.2g} after a prompt of {length} tokens"
    return outputs
