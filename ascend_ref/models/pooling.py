# Exported from notebooks/models/04_pooling.md; last synced as 5afbdf3bc291.
"""A runner for models that answer with vectors or scores instead of tokens."""

import inspect
from typing import Any, cast

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.pooling_params import PoolingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput
from vllm.v1.pool.late_interaction_runner import LateInteractionRunner
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

from ascend_ref.device.base import Device
from ascend_ref.device.transfer import Transfer
from ascend_ref.requests import Share, departed
from ascend_ref.runner.runner import Runner
from ascend_ref.runner.side import Side


class TokenTypes(Side):
    def __init__(self, runner: Runner) -> None:
        self.types = runner.device.zeros((runner.forward.most_tokens,), torch.int32)

    def stage(self, shares: list[Share], transfer: Transfer) -> bool:
        types = []
        for request, start, end, _ in shares:
            extras = cast(PoolingParams, request.pooling).extra_kwargs or {}
            first, last = extras.get("compressed_token_type_ids") or (0, 0)
            types.append((first <= (at := np.arange(start, end))) & (at < last))
        self.staged = transfer.stage(np.concatenate(types))
        return True

    def load(self) -> None:
        self.types[: len(types := self.staged())].copy_(types)

    def supply(self, arguments: dict[str, Any]) -> None:
        arguments["token_type_ids"] = self.types[: len(arguments["input_ids"])]


class PoolingRunner(Runner):
    def __init__(self, config: VllmConfig, device: Device, model: Any, *parts: Any) -> None:
        super().__init__(config, device, model, *parts)
        self.tasks = tuple(sorted(model.pooler.get_supported_tasks()))
        self.states: dict[str, PoolingStates] = {}
        self.late = LateInteractionRunner(enable_flash=False)  # scores ColBERT's token vectors
        if "token_type_ids" in inspect.signature(model.forward).parameters:
            self.sides.append(TokenTypes(self))

    def follow(self, schedule: SchedulerOutput) -> list[Share]:
        self.late.on_requests_finished(schedule.finished_req_ids)
        for request_id in departed(schedule):
            self.states.pop(request_id, None)
        for new in schedule.scheduled_new_reqs:
            params = cast(PoolingParams, new.pooling_params)
            self.model.pooler.get_pooling_updates(params.task).apply(params)
            self.late.register_request(new.req_id, params)
            self.states[new.req_id] = PoolingStates()
        return super().follow(schedule)

    def describe(self, shares: list[Share], edges: torch.Tensor) -> PoolingMetadata:
        requests = [share.request for share in shares]
        params = [cast(PoolingParams, request.pooling) for request in requests]
        prompts = None
        if any(each.requires_token_ids for each in params):
            rows = [torch.tensor(request.tokens) for request in requests]
            prompts = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        lengths = torch.tensor([request.prompt_length for request in requests])
        states = [self.states[request.id] for request in requests]
        metadata = PoolingMetadata(lengths, None, prompts, params, states)
        starts, ends = np.array([share[1:3] for share in shares]).T.copy()
        metadata.build_pooling_cursor(ends - starts, torch.from_numpy(ends), edges.device, edges)
        return metadata

    @torch.inference_mode()
    def launch(self, schedule: SchedulerOutput) -> ModelRunnerOutput:
        if not (shares := self.follow(schedule)):
            return EMPTY_MODEL_RUNNER_OUTPUT
        prepared = self.prepare(shares, transfer := Transfer(self.device), None)
        ends = prepared.batch.query_ends[: len(shares)]
        edges = transfer.stage([0, *ends])
        transfer.send()

        hidden = self.run(prepared).hidden[: ends[-1]].clone()
        metadata = self.describe(shares, edges())
        ids, done = [s.request.id for s in shares], [bool(s.rows) for s in shares]
        pooled = self.model.pooler(hidden, metadata)
        pooled = self.late.postprocess_pooler_output(pooled, metadata.pooling_params, ids, done)
        if isinstance(pooled, torch.Tensor):  # one download for all
            rows = [*transfer.fetch(pooled)]
        else:
            rows = [row if row is None else transfer.fetch(row) for row in pooled]
        transfer.close()
        transfer.wait()
        answers = [row if last else None for row, last in zip(rows, done, strict=True)]
        return ModelRunnerOutput(req_ids=ids, pooler_output=answers)
