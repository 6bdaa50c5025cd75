"""Each model family reaches the fused operators, and agrees with transformers."""

import pytest
import torch

from ascend_ref import ops
from ascend_ref.device.current import current_device
from tools.oracle import check, generate, greedy
from tools.tiny import SHAPE, engine, random_prompt, tiny_model

pytestmark = pytest.mark.emulated

ORIGINAL = {"original_max_position_embeddings": 256, "factor": 4.0, "rope_theta": 1e4}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
LINEAR = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
FAMILIES = {
    "llama3-rope-tied": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama-linear-rope-biases": (
        "llama",
        {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True},
    ),
    "qwen2-yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **ORIGINAL}}),
    "qwen3-head-128": ("qwen3", {"head_dim": 128}),
    "mistral-window": ("mistral", {"sliding_window": 100}),
    "glm4-partial-interleaved-rope": ("glm4", {"pad_token_id": 0}),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name):
    family, changes = FAMILIES[name]
    coarse = family == "glm4" and torch.float32 not in current_device().dtypes  # it has no float16
    llm = engine(tiny_model(family, **changes), **({"dtype": "bfloat16"} if coarse else {}))
    check(llm, [random_prompt(length) for length in (1, 99, 101, 300, 530)], greedy(6))
    check(llm, [random_prompt(390)], greedy(4))  # decoding alone, far past any window

    with ops.count_calls() as calls:
        generate(llm, [random_prompt(50)], greedy(1))
    layers = SHAPE["num_hidden_layers"]
    assert calls["npu_add_rms_norm"] == 2 * layers
    assert calls["npu_rms_norm"] == 1 + 2 * layers * (family in ("qwen3", "glm4"))
    assert calls["linear"] == 4 * layers + 1
    for operator in ("mrope", "swiglu", "scatter_pa_kv_cache", "fused_infer_attention_score.out"):
        assert calls[f"npu_{operator}"] == layers, operator


def test_window_without_graphs():
    llm = engine(tiny_model("mistral", sliding_window=100), enforce_eager=True)
    check(llm, [random_prompt(length) for length in (5, 260, 131)], greedy(6))


def test_transformers_implementation():
    check(engine(model_impl="transformers"), [random_prompt(n) for n in (3, 200)], greedy(5))
