# Exported from notebooks/engine/02_plugin.md; last synced as cc8f11863446.
"""Qwen2 on vLLM's Llama layers, from which it differs by a bias on query, key and value."""

from vllm.config import VllmConfig
from vllm.model_executor.models.llama import LlamaForCausalLM


class Qwen2ForCausalLM(LlamaForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        vllm_config.model_config.hf_config.qkv_bias = True
        super().__init__(vllm_config=vllm_config, prefix=prefix)
