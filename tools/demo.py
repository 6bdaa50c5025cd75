"""Chat with a small model through vLLM: `python -m tools.demo ["A question" ...]`.

Nothing here names the backend. vLLM finds it because it is installed.
"""

import os
import sys
import time
from typing import Any

from tools.environment import IN_PROCESS, LOOPBACK

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Explain in two sentences what a compiler does."]


def main(questions: list[str]) -> None:
    os.environ.update({"VLLM_LOGGING_LEVEL": "WARNING", **IN_PROCESS, **LOOPBACK, **os.environ})
    from vllm import LLM, SamplingParams  # after the variables, which vLLM reads on import

    llm = LLM(MODEL)
    for question in questions:
        started = time.perf_counter()
        messages: Any = [{"role": "user", "content": question}]
        (result,) = llm.chat(
            messages,
            SamplingParams(temperature=0, max_tokens=128),
            use_tqdm=False,
        )
        answer, seconds = result.outputs[0], time.perf_counter() - started
        print(f"\n> {question}\n{answer.text}\n({len(answer.token_ids)} tokens in {seconds:.2f} s)")


if __name__ == "__main__":
    main(sys.argv[1:] or QUESTIONS)
