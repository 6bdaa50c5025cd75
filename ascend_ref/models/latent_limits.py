# Exported from notebooks/models/03_latent_attention.md; last synced as 0045d5262411.
"""The models with latent attention that a card can run, and the refusal of the others."""

from types import SimpleNamespace

from vllm.config import ModelConfig, VllmConfig

from ascend_ref.limits import Limit, unmet

LATENT, ROPE = 512, 64  # the only sizes that the card's attention takes
ARCHITECTURES = ("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM", "DeepSeekMTPModel")
SETTINGS: list[Limit] = [
    ("kv_lora_rank", [LATENT], "a card takes no other latent"),
    ("qk_rope_head_dim", [ROPE], "a card takes no other rotary size"),
    ("qk_nope_head_dim", [64, 128, 192, 256], "the host multiplies no other"),
    ("v_head_dim", [64, 128, 192, 256], "the host multiplies no other"),
    ("index_topk", [None], "sparse attention is not built"),
    ("sliding_window", [None], "latent attention with a window is not built"),
    ("llama_4_scaling", [None], "scaling queries by position is not built"),
    ("rope_interleave", [True, None], "vLLM always rotates neighbouring channels"),
    ("attention_bias", [False, None], "vLLM would drop the biases"),
]


def refusals(model: ModelConfig, config: VllmConfig) -> list[str]:
    if not model.is_deepseek_mla:
        return []
    given = {name: getattr(model.hf_text_config, name, None) for name, _, _ in SETTINGS}
    problems = unmet(SETTINGS, SimpleNamespace(**given))
    heads = model.get_num_attention_heads(config.parallel_config)
    others = {
        f"only that of {', '.join(ARCHITECTURES)} is built": model.architecture
        not in ARCHITECTURES,
        f"a card takes 1, 2, 4 ... 128 heads, not {heads}": heads not in [1 << n for n in range(8)],
        "VLLM_MLA_DISABLE, or attention in both directions, is not built": not model.use_mla,
        "LoRA is not built for it": config.lora_config is not None,
    }
    problems += [problem for problem, found in others.items() if found]
    return [f"{model.architecture} has latent attention, and {problem}" for problem in problems]
