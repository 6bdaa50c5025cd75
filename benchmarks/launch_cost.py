"""The host's cost of one decoding step: time and counts, through the real torch_npu.

    python -m benchmarks.launch_cost

The emulator's computing is switched off, so a step's time is vLLM's, ours and torch_npu's. CANN's
tiling and the driver are absent: this is a lower bound, and no measurement of a card.
"""

import argparse
import os
import statistics
import time
from collections import defaultdict
from itertools import count, product
from typing import Any

from ascend_ref import emulator
from benchmarks import report
from benchmarks.harness import hardware
from benchmarks.workloads import MODEL
from tools.environment import IN_PROCESS, LOOPBACK, QUIET

BATCHES = (1, 32)
SETTLING = 10  # steps that hold the prefill, or come too soon after it
REQUEST_IDS = map(str, count())


def start_engine(model: str, eager: bool) -> Any:
    from vllm import LLM

    options: dict[str, Any] = {"max_model_len": 512, "max_num_seqs": max(BATCHES)}
    options |= {"kv_cache_memory_bytes": 1 << 30, "load_format": "dummy"}  # no weight is read
    return LLM(model, dtype="bfloat16", enforce_eager=eager, **options).llm_engine


def decode(engine: Any, batch: int, steps: int, **sampling: Any) -> tuple[float, emulator.Counts]:
    """The median seconds of `steps` decoding steps, and the counts of one more."""
    from vllm import SamplingParams

    tokens = steps + 2 * SETTLING
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **sampling)
    for index in range(batch):
        engine.add_request(next(REQUEST_IDS), {"prompt_token_ids": [100 + index]}, params)
    times = []
    for _ in range(SETTLING + steps):
        began = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - began)
    with emulator.count() as counts:  # apart from the timed steps, since counting costs time
        engine.step()
    while engine.has_unfinished_requests():
        engine.step()
    return statistics.median(times[SETTLING:]), counts


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.launch_cost", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5, help="turns that each row takes")
    parser.add_argument("--steps", type=int, default=200, help="timed steps in a turn")
    parser.add_argument("--sample", action="store_true", help="temperature 0.8 and top-p 0.9")
    parser.add_argument("--publish", action="store_true", help="put the table in the docs")
    options = parser.parse_args()
    if options.rounds < 1 or not 1 <= options.steps <= 480:
        parser.error("a run needs at least one round, of 1 to 480 steps")
    sampling = {"temperature": 0.8, "top_p": 0.9} if options.sample else {"temperature": 0}
    os.environ.update({**QUIET, **LOOPBACK, **IN_PROCESS, "ASCEND_REF_DEVICE": "emulator"})
    emulator.start()

    times, counts = defaultdict(list), {}
    with emulator.computing(False):
        engines = {
            mode: start_engine(options.model, mode == "eager") for mode in ("eager", "graph")
        }
        for _, mode, batch in product(range(options.rounds), engines, BATCHES):
            seconds, counts[mode, batch] = decode(engines[mode], batch, options.steps, **sampling)
            times[mode, batch].append(seconds)
        for engine in engines.values():
            engine.engine_core.shutdown()

    columns = "launches", "updates", "replays", "uploads", "downloads", "waits"
    rows = [
        [mode, str(batch), f"{statistics.median(samples) * 1e3:.2f}"]
        + [str(getattr(counts[mode, batch], name)) for name in columns]
        for (mode, batch), samples in times.items()
    ]
    table = report.markdown(["mode", "batch", "ms a step", *columns], rows)
    print(table)
    if options.publish:
        report.place("launch", f"{table}\n\nMedians of {options.rounds} rounds on {hardware()}.")


if __name__ == "__main__":
    main()
