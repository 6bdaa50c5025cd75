"""transformers, for the models that vLLM's CPU backend cannot run, and as a measure of loading."""

from importlib import import_module

import torch
import transformers

from benchmarks.workers import Measure, pictures, timed, work
from benchmarks.workloads import PICTURE, Workload


def start(model: str, imports: str = "") -> Measure:
    if imports:
        import_module(imports)
    config = transformers.AutoConfig.from_pretrained(model)
    sees = hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    network = kind.from_pretrained(model, dtype=torch.bfloat16)
    processor = transformers.AutoProcessor.from_pretrained(model)

    def run(workload: Workload) -> None:
        if workload.images:
            texts, images = [PICTURE] * workload.batch, pictures(workload.batch)
            inputs = processor(text=texts, images=images, return_tensors="pt")
        else:
            ids = torch.tensor(workload.random_prompts(config.vocab_size))
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        count = workload.new_tokens
        network.generate(**inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count)

    return timed(run)


if __name__ == "__main__":
    work(start, "transformers", "torch")
