# Exported from notebooks/engine/02_plugin.md; last synced as ff0a94ded031.
"""A vLLM backend for Huawei Ascend NPUs. Importing it loads neither torch nor vLLM."""


def register_platform() -> str | None:
    """vLLM's platform hook: name our platform class, or step aside."""
    from ascend_ref.device.choice import choose
    from ascend_ref.versions import require_supported_vllm

    try:
        if choose().name is None:
            return None
        require_supported_vllm()
    except RuntimeError as problem:
        # vLLM swallows an Exception from this hook and carries on without a platform.
        raise SystemExit(f"ascend_ref: {problem}") from problem
    return "ascend_ref.platform.AscendPlatform"


NATIVE_MODELS = {
    "LlamaForCausalLM": "vllm.model_executor.models.llama:LlamaForCausalLM",
    "Qwen2ForCausalLM": "ascend_ref.qwen2:Qwen2ForCausalLM",
}


def register_models() -> None:
    """vLLM's general hook: the model classes whose layers we can fuse, and our file formats."""
    from vllm import ModelRegistry
    from vllm.platforms import current_platform

    if type(current_platform).__module__ == "ascend_ref.platform":
        for architecture, path in NATIVE_MODELS.items():
            ModelRegistry.register_model(architecture, path)
        from ascend_ref.quantization import loading

        loading.register()
