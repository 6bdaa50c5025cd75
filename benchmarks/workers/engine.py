"""Any vLLM backend, through `LLM.generate`."""

import time
from typing import Any

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from benchmarks.models import adapter_folders
from benchmarks.workers import Run, pictures, timed, work
from benchmarks.workloads import PICTURE, Workload


def decode(engine: Any, prompt: Any, sampling: SamplingParams) -> float:
    """Run one request, and return the time of its first token.

    An engine that schedules ahead may have computed the second by then.
    """
    engine.add_request("decoding", prompt, sampling)
    while not engine.step():
        pass
    first = time.perf_counter()
    while engine.has_unfinished_requests():
        engine.step()
    return first


def generator(**options: Any) -> Run:
    folders = enumerate(adapter_folders(options), 1)
    adapters = [LoRARequest(folder.name, number, str(folder)) for number, folder in folders]
    llm = LLM(**options)
    vocabulary_size = llm.model_config.get_vocab_size()

    def run(workload: Workload) -> float | None:
        prompts = [
            workload.text or {"prompt_token_ids": tokens}
            for tokens in workload.random_prompts(vocabulary_size)
        ]
        if workload.images:
            prompts = [
                {"prompt": PICTURE, "multi_modal_data": {"image": image}}
                for image in pictures(workload.batch)
            ]
        if not workload.new_tokens:
            llm.embed(prompts, use_tqdm=False)
            return None
        sampling = SamplingParams(
            **{"temperature": 0, **workload.sampling},
            max_tokens=workload.new_tokens,
            ignore_eos=True,
            structured_outputs=workload.schema and StructuredOutputsParams(json=workload.schema),
        )
        if workload.decoding:
            return decode(llm.llm_engine, prompts[0], sampling)
        chosen = None
        if workload.adapters:
            chosen = [adapters[index % workload.adapters] for index in range(workload.batch)]
        results = llm.generate(prompts, sampling, lora_request=chosen, use_tqdm=False)
        lengths = [len(result.outputs[0].token_ids) for result in results]
        assert lengths == [workload.new_tokens] * workload.batch, lengths
        return None

    return run


if __name__ == "__main__":
    work(lambda **options: timed(generator(**options)), "vllm", "torch")
