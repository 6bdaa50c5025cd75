# Exported from notebooks/engine/03_options.md; last synced as 83d9733e8436.
"""The refusal of a single request, before it can reach the engine."""

import math

from vllm.config import ModelConfig, VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import cached_tokenizer_from_config

from ascend_ref.limits import NOT_BUILT

UNSUPPORTED_FIELDS = {  # each with the value that turns it off
    "prompt_logprob_token_ids": None,
    "thinking_token_budget": None,
    "routed_experts_prompt_start": 0,
    "watermarking": False,
}


def check_request(params: SamplingParams | PoolingParams) -> None:
    """Refuse one request, before it reaches the engine. The server answers with a 400."""
    if isinstance(params, PoolingParams):
        return
    for name, off in UNSUPPORTED_FIELDS.items():
        if (value := getattr(params, name)) is not None and (off is None or value != off):
            raise VLLMValidationError(f"{name} is refused: {NOT_BUILT}", parameter=name)
    if any(math.isnan(bias) for bias in (params.logit_bias or {}).values()):
        raise VLLMValidationError("logit_bias holds NaN", parameter="logit_bias")


def check_bans(model: ModelConfig, params: SamplingParams) -> None:
    if not (params.allowed_token_ids and params.bad_words):
        return
    if (tokenizer := cached_tokenizer_from_config(model)) is not None:
        (params := params.clone()).update_from_tokenizer(tokenizer)
    banned = {word[0] for word in params.bad_words_token_ids or () if len(word) == 1}
    if banned.issuperset(params.allowed_token_ids or ()):
        problem = "bad_words bans every one of allowed_token_ids"
        raise VLLMValidationError(problem, parameter="bad_words")


def check_pairing(config: VllmConfig, params: SamplingParams | PoolingParams, salted: bool) -> None:
    """Refuse a request that asks for a promise which this engine's settings would break."""
    if isinstance(params, SamplingParams):
        check_bans(config.model_config, params)
    rule = params.structured_outputs if isinstance(params, SamplingParams) else None
    if rule and rule.structural_tag and config.structured_outputs_config.backend == "guidance":
        raise VLLMValidationError(
            "structural_tag is refused with the guidance backend, to which vLLM passes a tag's "
            "schema in a form that accepts any JSON. Use xgrammar, or the default",
            parameter="structured_outputs",
        )
    drafter = config.speculative_config
    remembers = drafter and drafter.suffix_decoding_max_cached_requests
    if salted and drafter and drafter.method == "suffix" and remembers:
        raise VLLMValidationError(
            "cache_salt is refused while suffix decoding shares its memory of answers between "
            "clients. Start with suffix_decoding_max_cached_requests set to 0",
            parameter="cache_salt",
        )
