# Exported from notebooks/features/02_lora.md; last synced as 57270d5f1bc7.
"""The layers that adapters attach to, and the hook that adds an adapter's update to them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor, nn
from vllm.config.lora import LoRAConfig
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.utils import get_packed_modules_mapping


class Part(NamedTuple):
    """One side of a weight, of which a rank of a tensor-parallel engine holds only some."""

    size: int
    own: Sequence[int]


@dataclass(eq=False)
class Site:
    layer: Any
    inputs: Part  # for a table, the vocabulary
    parts: dict[str, Part]  # the modules that were fused into the layer, and their outputs
    enabled: bool
    is_table: bool = False


def share(size: int, ranks: int = 1, rank: int = 0) -> Part:
    return Part(size, range(size // ranks * rank, size // ranks * (rank + 1)))


def output_parts(layer: Any) -> list[Part]:
    ranks, rank = (
        (layer.tp_size, layer.tp_rank) if isinstance(layer, ColumnParallelLinear) else (1, 0)
    )
    copies = [1] * len(layer.output_partition_sizes)
    if isinstance(layer, QKVParallelLinear):
        copies[1:3] = [layer.num_kv_head_replicas] * 2
    return [
        share(own * ranks // count, ranks // count, rank // count)
        for own, count in zip(layer.output_partition_sizes, copies, strict=True)
    ]


def joined(parts: list[Part]) -> Part:
    starts = list(accumulate((part.size for part in parts), initial=0))
    own = [start + row for part, start in zip(parts, starts, strict=False) for row in part.own]
    return Part(starts[-1], own)


def find_sites(model: nn.Module, config: LoRAConfig) -> Iterator[Site]:
    """Every layer that could take an adapter, whether or not the options allow it one."""
    fused, targets = get_packed_modules_mapping(model), config.target_modules
    layer: Any
    for name, layer in model.named_modules(remove_duplicate=False):
        stem, dot, leaf = name.rpartition(".")
        enabled = is_in_target_modules(name, targets, fused)
        if isinstance(layer, LinearBase):
            names, parts = fused.get(leaf, [leaf]), output_parts(layer)
            if len(names) != len(parts):  # the checkpoint is fused too, as Phi-3's is
                names, parts = [leaf], [joined(parts)]
            split = (layer.tp_size, layer.tp_rank) if isinstance(layer, RowParallelLinear) else ()
            named = {stem + dot + each: part for each, part in zip(names, parts, strict=True)}
            yield Site(layer, share(layer.input_size, *split), named, enabled)
        elif isinstance(layer, VocabParallelEmbedding):
            enabled &= targets is not None or config.enable_embedding_modules
            shard, hidden = layer.shard_indices, share(layer.embedding_dim)
            own = range(shard.org_vocab_start_index, shard.org_vocab_end_index)
            vocabulary = Part(layer.org_vocab_size, own)
            if isinstance(layer, ParallelLMHead) or leaf == "lm_head":
                yield Site(layer, hidden, {name: vocabulary}, enabled)
            else:
                yield Site(layer, vocabulary, {name: hidden}, enabled, is_table=True)


class AdaptedMethod:
    """Wraps a site's quantization method. `update(site, x, y)` adds to the output in place."""

    def __init__(self, site: Site, update: Callable[[Site, Tensor, Tensor], None]) -> None:
        self.base, self.site, self.update = site.layer.quant_method, site, update

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base, name)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y: Tensor = self.base.apply(layer, x, bias)
        if not self.site.is_table:
            self.update(self.site, x, y)
        return y

    def embedding(self, layer: nn.Module, ids: Tensor) -> Tensor:
        y: Tensor = self.base.embedding(layer, ids)
        if self.site.is_table:
            self.update(self.site, ids, y)
        return y
