# Exported from notebooks/models/05_images.md; last synced as 688bd658f480.
"""The side inputs of a model that reads images."""

from dataclasses import replace
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.multimodal.inputs import MultiModalKwargsItem
from vllm.multimodal.utils import group_and_batch_mm_kwargs
from vllm.v1.core.sched.output import SchedulerOutput

from ascend_ref.device.transfer import Transfer
from ascend_ref.layers import encoder, grid_rope  # noqa: F401 (importing registers their layers)
from ascend_ref.requests import Request, Share
from ascend_ref.runner.runner import Runner
from ascend_ref.runner.side import Side


class Images(Side):
    def __init__(self, runner: Runner) -> None:
        self.runner, self.model = runner, runner.model
        self.budget = MultiModalBudget(runner.config, MULTIMODAL_REGISTRY, enable_cache=False)
        if others := sorted(self.budget.mm_max_toks_per_item.keys() - {"image", "video"}):
            raise ValueError(
                f"ascend_ref cannot run a model with {' and '.join(others)} inputs. Turn them off "
                f"with --limit-mm-per-prompt.{others[0]} 0"
            )
        self.encoded: dict[str, Tensor] = {}  # by the hash of the image
        self.pieces: list[Tensor] = []  # the vectors of this step, in order
        self.rows: list[int] = []  # and the rows that they replace

    def encode(self, modality: str, item: MultiModalKwargsItem) -> Tensor:
        device = torch.device(self.runner.device.type)
        ((*_, inputs),) = group_and_batch_mm_kwargs([(modality, item)], device=device)
        vectors: Tensor = self.model.embed_multimodal(**inputs)[0]
        return vectors

    def forget(self) -> None:
        self.encoded.clear()

    def follow(self, schedule: SchedulerOutput) -> None:
        for name in schedule.free_encoder_mm_hashes:
            self.encoded.pop(name, None)
        for request_id, updates in schedule.encoder_input_updates.items():
            media = self.runner.requests[request_id].media
            for index, item in updates.items():
                media[index] = replace(media[index], data=item)
        for request_id, indices in schedule.scheduled_encoder_inputs.items():
            for image in (self.runner.requests[request_id].media[index] for index in indices):
                if image.identifier not in self.encoded and image.data is not None:
                    self.encoded[image.identifier] = self.encode(image.modality, image.data)

    def stage(self, shares: list[Share], transfer: Transfer) -> bool:
        self.pieces, self.rows, row = [], [], 0
        for request, start, end, _ in shares:
            for image in request.media if start < request.prompt_length else ():
                place = image.mm_position
                first, last = max(start - place.offset, 0), min(end - place.offset, place.length)
                if first >= last:
                    continue
                inside = torch.arange(first, last)
                inside = inside if place.is_embed is None else inside[place.is_embed[first:last]]
                if len(inside):
                    self.rows += (inside + (row + place.offset - start)).tolist()
                    span = slice(*place.get_embeds_indices_in_range(first, last))
                    self.pieces.append(self.encoded[image.identifier][span])
            row += end - start
        return not self.pieces

    def supply(self, arguments: dict[str, Any]) -> None:
        ids, mask = arguments["input_ids"], None
        if self.pieces:
            mask = torch.zeros(len(ids), dtype=torch.bool)
            mask[self.rows] = True
        arguments["inputs_embeds"] = self.model.embed_input_ids(
            ids, multimodal_embeddings=self.pieces, is_multimodal=mask
        )
        arguments["input_ids"] = ids if requires_raw_input_tokens(self.model) else None
        self.pieces = []

    def reserve(self) -> int:
        budget, model = self.budget, self.runner.config.model_config
        if model.get_multimodal_config().skip_mm_profiling:
            return 0
        tower = self.runner.device.tower_bytes(
            lambda: [self.encode(*item) for item in budget.get_dummy_encoder_profile_inputs()[:1]]
        )
        itemsize = cast(torch.dtype, model.dtype).itemsize
        return tower + budget.encoder_cache_size * model.get_inputs_embeds_size() * itemsize


class GridPositions(Side):
    def __init__(self, runner: Runner) -> None:
        self.model, self.requests = runner.model, runner.requests
        axes = runner.config.model_config.mrope_num_dims
        self.positions = runner.device.zeros((axes, runner.forward.most_tokens), torch.int32)
        self.known: WeakKeyDictionary[Request, tuple[Tensor, int]] = WeakKeyDictionary()

    def follow(self, schedule: SchedulerOutput) -> None:
        for new in schedule.scheduled_new_reqs:
            grid = self.model.get_mrope_input_positions(new.prompt_token_ids, new.mm_features)
            self.known[self.requests[new.req_id]] = grid

    def of(self, request: Request, start: int, end: int) -> npt.NDArray[np.int64]:
        grid, shift = self.known[request]
        later = np.arange(max(start, request.prompt_length), end) + shift
        return np.hstack([grid.numpy()[:, start:end], later[None].repeat(len(grid), 0)])

    def stage(self, shares: list[Share], transfer: Transfer) -> bool:
        self.staged = transfer.stage(np.hstack([self.of(*share[:3]) for share in shares]))
        return True

    def load(self) -> None:
        self.positions[:, : (positions := self.staged()).shape[1]].copy_(positions)

    def supply(self, arguments: dict[str, Any]) -> None:
        arguments["positions"] = self.positions[:, : len(arguments["positions"])]


def sides(runner: Runner) -> list[Side]:
    model = runner.config.model_config
    embeds = model.supports_multimodal_inputs and get_pp_group().is_first_rank
    needed = {Images: embeds, GridPositions: model.uses_mrope}
    return [kind(runner) for kind, wanted in needed.items() if wanted]
