"""Any vLLM backend, through `LLM.generate`."""

from typing import Any

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from benchmarks.peers import CACHE
from benchmarks.workers import Measure, timed, work
from benchmarks.workloads import Workload


def adapter(model: str, rank: int, number: int) -> LoRARequest:
    """A random PEFT adapter on every linear layer, with neither matrix zero."""
    path = CACHE / "adapters" / model / f"rank-{rank}-{number}"
    if not (path / "adapter_config.json").exists():
        import peft  # the peers have none, and need none
        import transformers

        transformers.set_seed(number)
        base = transformers.AutoModelForCausalLM.from_pretrained(model)
        config = peft.LoraConfig(
            r=rank, lora_alpha=1, target_modules="all-linear", init_lora_weights=False
        )
        peft.get_peft_model(base, config).save_pretrained(path)
    return LoRARequest(path.name, number, str(path))


def start(**options: Any) -> Measure:
    numbers = range(1, options.get("max_loras", 0) + 1)
    adapters = [adapter(options["model"], options["max_lora_rank"], n) for n in numbers]
    llm = LLM(**options)
    vocabulary_size = llm.model_config.get_vocab_size()

    def run(workload: Workload) -> None:
        prompts = [
            workload.text or {"prompt_token_ids": tokens}
            for tokens in workload.random_prompts(vocabulary_size)
        ]
        sampling = SamplingParams(
            **{"temperature": 0, **workload.sampling},
            max_tokens=workload.new_tokens,
            ignore_eos=True,
            structured_outputs=workload.schema and StructuredOutputsParams(json=workload.schema),
        )
        chosen = None
        if workload.adapters:
            chosen = [adapters[index % workload.adapters] for index in range(workload.batch)]
        results = llm.generate(prompts, sampling, lora_request=chosen, use_tqdm=False)
        lengths = [len(result.outputs[0].token_ids) for result in results]
        assert lengths == [workload.new_tokens] * workload.batch, lengths

    return timed(run)


if __name__ == "__main__":
    work(start, "vllm", "torch")
