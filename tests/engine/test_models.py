"""Each model family reaches the fused operators, and agrees with transformers."""

import pytest
import transformers
from vllm import LLM

from ascend_ref import ops
from tools.oracle import check, generate, greedy
from tools.tiny import SHAPE, engine, finest, introduce, random_prompt, tiny_model, worker

pytestmark = pytest.mark.emulated

ORIGINAL = {"original_max_position_embeddings": 256, "factor": 4.0, "rope_theta": 1e4}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
LINEAR = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
KINDS = ["sliding_attention"] * 2 + ["full_attention"] + ["sliding_attention"]
MIXED = {"num_hidden_layers": 4, "layer_types": KINDS, "sliding_window": 100}
FAMILIES = {
    "llama3-rope-tied": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama-linear-rope-biases": (
        "llama",
        {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True},
    ),
    "qwen2-yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **ORIGINAL}}),
    "qwen3-head-128": ("qwen3", {"head_dim": 128}),
    "mistral-window": ("mistral", {"sliding_window": 100}),
    "gemma3-window-and-full": ("gemma3_text", MIXED),
    "glm4-partial-interleaved-rope": ("glm4", {"pad_token_id": 0}),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name):
    family, changes = FAMILIES[name]
    dtype = finest("bfloat16" if family in ("glm4", "gemma3_text") else "float16")  # as vLLM allows
    llm = engine(tiny_model(family, **changes), dtype=dtype)
    check(llm, [random_prompt(length) for length in (1, 99, 101, 300, 530)], greedy(6))
    check(llm, [random_prompt(390)], greedy(4))  # decoding alone, far past any window

    with ops.count_calls() as calls:
        generate(llm, [random_prompt(50)], greedy(1))
    layers, gemma = (SHAPE | changes)["num_hidden_layers"], family == "gemma3_text"
    extra_norms = {"qwen3": 2, "glm4": 2, "gemma3_text": 4}.get(family, 0)
    assert calls["npu_add_rms_norm"] + calls["npu_rms_norm"] == 1 + (2 + extra_norms) * layers
    assert gemma or calls["npu_add_rms_norm"] == 2 * layers
    assert calls["npu_swiglu"] == (0 if gemma else layers)
    assert calls["linear"] == 4 * layers + 1
    for operator in ("mrope", "scatter_pa_kv_cache", "fused_infer_attention_score.out"):
        assert calls[f"npu_{operator}"] == layers, operator


def test_window_without_graphs():
    llm = engine(tiny_model("mistral", sliding_window=100), enforce_eager=True)
    check(llm, [random_prompt(length) for length in (5, 260, 131)], greedy(6))


def test_transformers_implementation():
    check(engine(model_impl="transformers"), [random_prompt(n) for n in (3, 200)], greedy(5))


def test_groups_whose_layers_differ_in_size():
    sizes = {"global_head_dim": 64, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    sizes |= {"hidden_size_per_layer_input": 0, "pad_token_id": 0}
    kinds = {"num_hidden_layers": 3, "layer_types": KINDS[:3]}
    model = tiny_model("gemma4_text", **MIXED | kinds | sizes)
    llm = engine(model, dtype=finest("bfloat16"), max_num_seqs=4)
    assert sorted(worker(llm).runner.requests.splits) == [1, 1, 2]
    prompts = [random_prompt(length) for length in (3, 255, 257, 700)]
    check(llm, prompts, greedy(5))
    assert check(llm, prompts[-1:], greedy(3))[0].num_cached_tokens == 512


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("bloom", {"n_head": 2}, "ALiBi"),
        ("gemma2", {}, "soft-capping"),
        ("mamba", {}, "state-space"),
        ("whisper", {"pad_token_id": 0, "decoder_attention_heads": 2}, "an encoder and a decoder"),
        ("llama", {"head_dim": 80}, "head size 80"),
    ],
)
def test_what_cannot_run_is_refused_by_name(family, changes, named, tmp_path):
    config = transformers.AutoConfig.for_model(family, **SHAPE | changes)
    kind = "ForConditionalGeneration" if family == "whisper" else "ForCausalLM"
    config.architectures = [type(config).__name__.replace("Config", kind)]
    config.save_pretrained(tmp_path)
    introduce(str(tmp_path))
    with pytest.raises(ValueError, match=named):
        LLM(str(tmp_path), load_format="dummy", skip_tokenizer_init=True, dtype="bfloat16")
