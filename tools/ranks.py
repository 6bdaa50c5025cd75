"""Tiny engines with several ranks, for tests and chapters.

    with Ranks(tensor_parallel_size=2) as llm:
        oracle.check(llm, prompts)

vLLM forks its workers, which goes wrong in a process that already holds an engine, and spawning
them imports vLLM once for each. So each engine is forked from one server that has imported it.
"""

import asyncio
import itertools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any, Self

import cloudpickle  # type: ignore[import-untyped]
import psutil
import torch
from vllm import LLM, AsyncEngineArgs
from vllm.v1.engine.async_llm import AsyncLLM

from ascend_ref.device.current import current_device
from tools import tiny

PATIENCE = 600  # seconds, after which an engine counts as hung
ENGINE: list[Any] = []  # the one engine of a forked process
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [__name__, "ascend_ref.worker", "vllm.model_executor.models.llama", "vllm.v1.executor"]
)


class Replicas:
    """As much of `LLM` as the tests use, over the engine of `vllm serve --data-parallel-size`."""

    def __init__(self, **options: Any) -> None:
        exact = "float32" if torch.float32 in current_device().dtypes else "float16"
        self.wait = asyncio.new_event_loop().run_until_complete
        arguments = AsyncEngineArgs(**{"dtype": exact, **tiny.ENGINE, **options})
        self.llm_engine = AsyncLLM.from_engine_args(arguments)
        self.model_config, self.numbers = self.llm_engine.model_config, itertools.count()

    def generate(self, prompts: Any, params: Any, ranks: Sequence[int] = (), **_: Any) -> Any:
        """`ranks` names the replica of each prompt. Without it vLLM balances them."""

        async def one(prompt: Any, rank: int | None) -> Any:
            name = str(next(self.numbers))
            stream = self.llm_engine.generate(prompt, params, name, data_parallel_rank=rank)
            return [output async for output in stream][-1]

        async def every() -> Any:
            return await asyncio.gather(
                *itertools.starmap(one, itertools.zip_longest(prompts, ranks))
            )

        return self.wait(every())

    def collective_rpc(self, function: Any) -> Any:
        """Every replica runs it, but only the first one's answers come back."""
        return self.wait(self.llm_engine.collective_rpc(function))


def start(environment: dict[str, str], options: dict[str, Any]) -> None:
    os.environ.update(environment, VLLM_ALLOW_INSECURE_SERIALIZATION="1")
    # A CUDA build of torch says yes in any forked child, GPU or not, and vLLM would then spawn.
    torch.cuda._is_in_bad_fork = lambda: False
    ENGINE.append((Replicas if "data_parallel_size" in options else tiny.engine)(**options))


def run(function: bytes) -> Any:
    return cloudpickle.loads(function)(*ENGINE)


class Ranks:
    """Takes the arguments of `tiny.engine`, and passes for its `LLM` with `tools.oracle`."""

    def __init__(
        self, model: str | None = None, environment: dict[str, str] | None = None, **options: Any
    ) -> None:
        self.pool = ProcessPoolExecutor(1, CONTEXT)
        self.process = psutil.Process(self.pool.submit(os.getpid).result(PATIENCE))
        options["model"] = model or tiny.tiny_model()
        try:
            self.pool.submit(start, {**os.environ, **(environment or {})}, options).result(PATIENCE)
            self.model_config = self.call(lambda llm: llm.model_config)
        except BaseException:
            self.close()
            raise

    def call(self, function: Callable[[LLM], Any]) -> Any:
        """Run `function(llm)` in the process that holds the real `LLM`."""
        return self.pool.submit(run, cloudpickle.dumps(function)).result(PATIENCE)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(lambda llm: llm.generate(*args, **kwargs))

    def collective_rpc(self, function: Callable[[Any], Any]) -> Any:
        """The list of `function(worker)` on each rank."""
        return self.call(lambda llm: llm.collective_rpc(function))

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            family = [self.process, *self.process.children(recursive=True)]
            with suppress(Exception):  # it may never have started, or be dead already
                shutdown = cloudpickle.dumps(lambda llm: llm.llm_engine.engine_core.shutdown())
                self.pool.submit(run, shutdown).result(30)
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.pool.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
