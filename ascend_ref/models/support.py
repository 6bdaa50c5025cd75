# Exported from notebooks/engine/03_options.md; last synced as b988fa732031.
"""What a model may not contain, as far as its configuration shows."""

from vllm.config import ModelConfig, VllmConfig

from ascend_ref.models import latent_limits

FEATURES = {
    "is_hybrid": "state-space layers",
    "is_attention_free": "state-space layers",
    "is_encoder_decoder": "an encoder and a decoder",
    "attention_chunk_size": "chunked local attention",
    "rswa_window": "a window that spares the prompt",
}
ATTENTION = {"attention", "full_attention", "sliding_attention"}


def refusals(model: ModelConfig, config: VllmConfig) -> list[str]:
    found = [feature for flag, feature in FEATURES.items() if getattr(model, flag)]
    # vLLM sets no flag for a model that it runs through transformers' own code.
    kinds = set(getattr(model.hf_text_config, "layer_types", None) or ()) - ATTENTION
    found += [f"state-space or other {kind} layers" for kind in sorted(kinds)]
    problems = [f"{model.architecture} has {feature}, which is not built" for feature in found]
    return problems + latent_limits.refusals(model, config)
