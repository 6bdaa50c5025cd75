# Exported from notebooks/features/03_lora_serving.md; last synced as b6cb3bb77a3d.
"""The adapters that a worker has read, and which of them each request is using."""

from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.utils.cache import LRUCache
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from ascend_ref.lora.bank import Adapter
from ascend_ref.lora.files import Reader
from ascend_ref.lora.scheduler import AdapterNews
from ascend_ref.parallel.ranks import gather
from ascend_ref.requests import departed
from ascend_ref.runner.step import Step

logger = init_logger("vllm.ascend_ref")
Source = tuple[str, str]  # a name and a path, which is all that the prefix cache knows


class Refusal(NamedTuple):
    source: Source
    reason: str


class Library:
    def __init__(self, reader: Reader, serving: dict[str, Adapter]) -> None:
        """`serving` is the router's table of each request's adapter, which we keep up to date."""
        self.reader, self.serving = reader, serving
        capacity = reader.config.max_cpu_loras or reader.config.max_loras
        self.loaded: LRUCache[int, Adapter] = LRUCache(capacity)
        self.digests: dict[Source, bytes] = {}
        self.refused: dict[str, Refusal] = {}  # by request
        self.cache_is_stale = False

    def load(self, lora: LoRARequest) -> Adapter:
        """The adapter, from memory if it is there. A failure leaves the library as it was."""
        source, known = (lora.name, lora.path), self.loaded.get(lora.adapter_id)
        if known and known.digest == self.digests.get(source) and not lora.load_inplace:
            return known
        adapter = self.loaded[lora.adapter_id] = self.read(lora)
        self.cache_is_stale |= self.digests.get(source, adapter.digest) != adapter.digest
        self.digests[source] = adapter.digest
        return adapter

    def read(self, lora: LoRARequest) -> Adapter:
        outcome: bytes | str | None  # a digest, an error, or nothing found
        try:
            adapter = self.reader.read(Path(get_adapter_absolute_path(lora.path)))
            outcome = adapter.digest
        except (FileNotFoundError, NotADirectoryError):
            outcome = None
        except Exception as error:  # the files are a stranger's, and may be wrong in any way
            outcome = str(error)
        outcomes = gather(outcome)
        if None in outcomes:
            raise LoRAAdapterNotFoundError(lora.name, lora.path)
        errors = [error for error in outcomes if isinstance(error, str)]
        if errors or len(set(outcomes)) > 1:
            reason = errors[0] if errors else "its files differ between the ranks"
            raise ValueError(f"LoRA adapter {lora.name} cannot be used: {reason}")
        return adapter

    def follow(self, schedule: SchedulerOutput) -> None:
        """Release the adapters of requests that have left, and load those of the new ones."""
        for request_id in departed(schedule):
            self.serving.pop(request_id, None)
            self.refused.pop(request_id, None)
        for new in schedule.scheduled_new_reqs:
            if lora := new.lora_request:
                source = lora.name, lora.path
                if reason := dict(self.refused.values()).get(source):
                    self.refused[new.req_id] = Refusal(source, reason)
                    continue
                try:
                    self.serving[new.req_id] = self.load(lora)
                except (ValueError, LoRAAdapterNotFoundError) as error:
                    logger.error("%s", error)
                    self.refused[new.req_id] = Refusal(source, str(error))

    def report(self, step: Step) -> Step | AdapterNews:
        """The step itself, unless there is something that the scheduler must hear first."""
        if not self.refused and not self.cache_is_stale:
            return step
        output, requests = step.get_output(), [share.request for share in step.shares]
        refused = [request for request in requests if request.id in self.refused]
        stale, self.cache_is_stale = self.cache_is_stale, False
        return AdapterNews(
            **{field.name: getattr(output, field.name) for field in fields(ModelRunnerOutput)},
            refused={request.id: self.refused[request.id].reason for request in refused},
            spoiled_blocks={b for request in refused for table in request.blocks for b in table},
            cache_is_stale=stale,
        )
