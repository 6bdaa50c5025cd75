"""Tiny engines with several ranks, for tests and chapters.

    with Ranks(tensor_parallel_size=2) as llm:
        oracle.check(llm, prompts)

vLLM forks its workers, which goes wrong in a process that already holds an engine, and spawning
them imports vLLM once for each. So every engine is forked from one server that has done the imports.
"""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any, Self

import cloudpickle
import psutil
from vllm import LLM

from tools import tiny

PATIENCE = 600  # seconds, after which an engine counts as hung
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [__name__, "ascend_ref.worker", "vllm.model_executor.models.llama", "vllm.v1.executor"]
)


def start(environment: dict[str, str], options: dict[str, Any]) -> None:
    os.environ.update(environment, VLLM_ALLOW_INSECURE_SERIALIZATION="1")
    tiny.engine(**options)


def run(function: bytes) -> Any:
    (llm,) = tiny.ENGINES.values()
    return cloudpickle.loads(function)(llm)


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
