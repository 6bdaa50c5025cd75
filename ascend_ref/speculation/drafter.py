# Exported from notebooks/features/04_speculation.md; last synced as d5222fa2c67e.
"""What every way of guessing tokens has in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from torch import nn
from vllm.model_executor.layers.attention import Attention

from ascend_ref.requests import Request, Share
from ascend_ref.runner.forward import Forward


class Drafter(ABC):
    cost = 0.0  # of drafting one token, as a share of one step of the target model
    prior = (1.0, 1.0)  # the hits and misses that a new request is credited with
    models: Sequence[nn.Module] = ()  # for the worker to pack
    forwards: Sequence[Forward] = ()  # to profile
    layers: Mapping[str, Attention] = {}  # and to give a cache

    @abstractmethod
    def propose(self, shares: list[Share], wanted: dict[Request, int]) -> dict[Request, list[int]]:
        """Guess at most `wanted[request]` tokens for each. The step of `shares` has settled."""

    def capture(self) -> None:  # noqa: B027
        """Record graphs, now that the KV cache exists."""

    def retire(self, request: Request) -> None:  # noqa: B027
        """The request has finished."""
