# Exported from notebooks/engine/07_runner.md; last synced as bb823d1a79cb.
"""A step whose results are still on their way from the device."""

from dataclasses import dataclass, field
from itertools import accumulate
from threading import Lock

from torch import Tensor
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsTensors, ModelRunnerOutput

from ascend_ref.device.transfer import Transfer
from ascend_ref.requests import Request, Share


@dataclass
class Step(AsyncModelRunnerOutput):
    shares: list[Share]
    transfer: Transfer
    sampled: Tensor | None = None  # these three are downloads, valid after the wait
    logprobs: LogprobsTensors | None = None
    prompt_logprobs: list[tuple[Request, list[LogprobsTensors]]] = field(default_factory=list)
    output: ModelRunnerOutput | None = None
    lock: Lock = field(default_factory=Lock)  # some executors collect from another thread

    def get_output(self) -> ModelRunnerOutput:
        with self.lock:
            if self.output is None:
                self.transfer.wait()
                self.output = self.settle()
        return self.output

    def get_kv_connector_output(self) -> None:
        return None

    def settle(self) -> ModelRunnerOutput:
        """Write the samples into their requests, and say what each one gained."""
        sampled = [] if self.sampled is None else self.sampled.tolist()
        first_rows = list(accumulate((share.rows for share in self.shares), initial=0))
        gained = [
            accept(share, sampled[row : row + share.rows]) if share.rows else []
            for share, row in zip(self.shares, first_rows, strict=False)
        ]
        drafted = [max(share.rows - 1, 0) for share in self.shares]
        return ModelRunnerOutput(
            req_ids=[share.request.id for share in self.shares],
            sampled_token_ids=gained,
            logprobs=self.logprobs.tolists(first_rows) if self.logprobs else None,
            prompt_logprobs_dict={
                request.id: LogprobsTensors.cat(chunks) for request, chunks in self.prompt_logprobs
            },
            num_drafted_tokens_per_req=drafted,
            num_verified_tokens_per_req=drafted,
        )


def accept(share: Share, samples: list[int]) -> list[int]:
    """Keep each draft that equals the model's own sample, and then the next sample."""
    request, kept = share.request, 0
    first = share.end - share.rows + 1  # the position of the first new token
    while kept < share.rows - 1 and request.tokens[first + kept] == samples[kept]:
        kept += 1
    request.tokens[first + kept] = samples[kept]
    if first + kept < share.end:  # a draft was wrong: forget it and all that followed
        del request.tokens[first + kept + 1 :]
        request.computed = first + kept
    return samples[: kept + 1]
