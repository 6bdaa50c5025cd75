# Exported from notebooks/features/04_speculation.md; last synced as d3f6e5c34cfb.
"""The speculative methods that are built, and the options that each one honours."""

from dataclasses import fields
from typing import TYPE_CHECKING, NamedTuple

from pydantic.fields import FieldInfo
from torch import nn
from vllm.config import VllmConfig
from vllm.utils.import_utils import resolve_obj_by_qualname

from ascend_ref.device.base import Device

if TYPE_CHECKING:
    from ascend_ref.speculation.drafter import Drafter


class Method(NamedTuple):
    drafter: str  # imported only by the worker
    options: tuple[str, ...]


COMMON = (
    *("method", "custom_method", "model", "max_model_len"),
    *("num_speculative_tokens", "num_speculative_tokens_per_batch_size"),
    *("target_model_config", "target_parallel_config"),  # vLLM fills in these four
    *("draft_model_config", "draft_parallel_config"),
)
WINDOW = ("prompt_lookup_min", "prompt_lookup_max")
SUFFIX = ("max_tree_depth", "max_cached_requests", "corpus_tokens")
CHECKPOINT = (
    *("subfolder", "revision", "code_revision", "draft_load_config"),
    *("enforce_eager", "draft_tensor_parallel_size", "draft_decode_context_parallel_size"),
    *WINDOW,  # vLLM overwrites these with zero
)
METHODS = {
    "ngram": Method("lookup.Ngram", WINDOW),
    "suffix": Method("lookup.Suffix", tuple(f"suffix_decoding_{name}" for name in SUFFIX)),
    "draft_model": Method("models.DraftModel", (*CHECKPOINT, "quantization")),
    "eagle": Method("models.Eagle", CHECKPOINT),
    "eagle3": Method("models.Eagle", CHECKPOINT),
    "mtp": Method("predictor.Predictor", (*CHECKPOINT, "quantization")),
}


def refusals(config: VllmConfig) -> list[str]:
    """Each part of the speculative configuration that we would otherwise ignore."""
    if (options := config.speculative_config) is None:
        return []
    name = options.custom_method or options.method
    if name not in METHODS:
        return [f"speculative method {name!r} is not built: choose from {', '.join(METHODS)}"]
    problems = []
    for field in fields(options):
        default = field.default.default if isinstance(field.default, FieldInfo) else field.default
        honoured = field.name in COMMON + METHODS[name].options
        if not honoured and getattr(options, field.name) != default:
            problems.append(f"speculative_config.{field.name} must be {default} with {name}")
    ranks = config.parallel_config.tensor_parallel_size
    if options.draft_tensor_parallel_size not in (None, ranks):
        problems.append("speculative_config.draft_tensor_parallel_size must be the target's")
    if options.enforce_eager is False and config.model_config.enforce_eager:
        problems.append("speculative_config.enforce_eager cannot be off while the target's is on")
    if name.startswith("eagle") and options.draft_model_config.quantization:
        problems.append("speculative_config.model is a quantized EAGLE head, which is not built")
    return problems + [problem for problem, found in conflicts(name, config).items() if found]


def conflicts(name: str, config: VllmConfig) -> dict[str, object]:
    """What speculation cannot be combined with, and whether this engine asks for it."""
    options, target = config.speculative_config, config.model_config
    assert options is not None
    draft = options.draft_model_config
    modelled, predictor = "draft_load_config" in METHODS[name].options, name == "mtp"
    return {
        f"{name} is not built for a mixture of experts with data_parallel_size": (
            modelled and target.is_moe and config.parallel_config.data_parallel_size > 1
        ),
        f"{name} cannot see images: use ngram or suffix, or pass --language-model-only": (
            modelled and target.supports_multimodal_inputs
        ),
        f"{name} is not built for multimodal RoPE": modelled and draft.uses_mrope,
        "mtp is built only for DeepSeek-V3's predictor": (
            predictor and draft.architecture != "DeepSeekMTPModel"
        ),
        "mtp needs a checkpoint whose num_nextn_predict_layers is 1": (
            predictor and getattr(draft.hf_config, "num_nextn_predict_layers", 0) != 1
        ),
        "speculative_config.quantization must be the target's with mtp": (
            predictor and options.quantization not in (None, target.quantization)
        ),
    }


def load_drafter(config: VllmConfig, device: Device, target: nn.Module) -> "Drafter | None":
    if (options := config.speculative_config) is None:
        return None
    path = f"ascend_ref.speculation.{METHODS[str(options.custom_method or options.method)].drafter}"
    drafter: Drafter = resolve_obj_by_qualname(path)(config, device, target)
    return drafter
