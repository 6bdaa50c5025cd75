# Exported from notebooks/features/02_lora.md; last synced as f3febbfacfc0.
"""The layers that adapters attach to, and the hook that adds an adapter's update to them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from vllm.config.lora import LoRAConfig
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.utils import get_packed_modules_mapping

from ascend_ref.parallel.shares import Part, input_part, joined, output_parts, split


@dataclass(eq=False)
class Site:
    layer: Any
    inputs: Part  # for a table, the vocabulary
    parts: dict[str, Part]  # the modules that were fused into the layer, and their outputs
    enabled: bool
    is_table: bool = False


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
            named = {stem + dot + each: part for each, part in zip(names, parts, strict=True)}
            yield Site(layer, input_part(layer), named, enabled)
        elif isinstance(layer, VocabParallelEmbedding):
            enabled &= targets is not None or config.enable_embedding_modules
            (vocabulary,), hidden = output_parts(layer), split(layer.embedding_dim)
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
