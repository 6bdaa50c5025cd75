"""Random LoRA adapters, made and saved by PEFT itself, and PEFT as their oracle."""

import itertools
import tempfile
from collections.abc import Sequence
from functools import cache
from typing import Any

import peft
import torch
from transformers.models.auto.modeling_auto import AutoModelForCausalLM
from vllm import LLM, RequestOutput
from vllm.lora.request import LoRARequest

from tools.oracle import TOLERANCE, generate, greedy, worst_error
from tools.tiny import scratch, tiny_model

NUMBERS = itertools.count(1)
ADAPTERS: dict[str, LoRARequest] = {}


def request_for(folder: object) -> LoRARequest:
    """A request under a name and a number that no engine has seen."""
    number = next(NUMBERS)
    return LoRARequest(f"adapter-{number}", number, str(folder))


def tiny_adapter(
    model: str | None = None, seed: int = 0, dtype: torch.dtype = torch.bfloat16, **config: Any
) -> LoRARequest:
    """An adapter for `model`, made once for each process. `config` goes to `peft.LoraConfig`."""
    model = model or tiny_model()
    config = {"r": 8, "lora_alpha": 4, "target_modules": "all-linear", **config}
    key = repr((model, seed, dtype, sorted(config.items())))
    if key not in ADAPTERS:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(seed)
            base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
            adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **config))
            for name, weight in adapted.named_parameters():
                if "lora_" in name:  # PEFT starts one matrix at zero, which changes nothing
                    weight.normal_(std=0.1)
        folder = tempfile.mkdtemp(prefix="adapter", dir=scratch())
        adapted.to(dtype).save_pretrained(folder)
        ADAPTERS[key] = request_for(folder)
    return ADAPTERS[key]


@cache
def peft_model(model: str, folder: str) -> Any:
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(base, folder).eval()


def adapted(model: str, adapter: LoRARequest | None) -> Any:
    """What `tools.oracle` should compare with, for a request that used `adapter`."""
    return peft_model(model, adapter.lora_path) if adapter else model


def check_adapters(
    llm: LLM,
    prompts: Sequence[list[int]],
    adapters: Sequence[LoRARequest | None],
    params: Any = None,
) -> list[RequestOutput]:
    """Generate greedily, each prompt with its adapter, and assert agreement with PEFT."""
    outputs = generate(llm, prompts, params or greedy(), lora_request=list(adapters))
    for index, (output, adapter) in enumerate(zip(outputs, adapters, strict=True)):
        assert output.outputs[0].finish_reason != "error", output.outputs[0].stop_reason
        error = worst_error(adapted(llm.model_config.model, adapter), output)
        assert error <= TOLERANCE[llm.model_config.dtype], f"request {index} is off by {error:.2g}"
    return outputs
