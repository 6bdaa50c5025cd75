"""Models that read images agree with transformers, wherever a chunk ends."""

import pytest
from vllm import EngineArgs

from ascend_ref import ops
from tools.oracle import greedy
from tools.pictures import check_pictures, noise, tiny_vision_model
from tools.tiny import engine, worker

FAMILIES = {
    "qwen2-vl": ("qwen2_vl", {}),
    "qwen2.5-vl": ("qwen2_5_vl", {}),
    "qwen3-vl": ("qwen3_vl", {}),
}
OPTIONS = {"max_num_batched_tokens": 40, "max_num_seqs": 4}
A, B, C = noise(168, 140), noise(112, 196, seed=1), noise(224, 224, seed=2)
CASES = [
    ("Compare <image> with <image> and then <image>.", [A, B, A]),
    ("No picture at all.", []),
    ("<image>", [C]),
    ("x" * 110 + "<image> across the end of a block " + "y" * 130 + "<image>?", [C, B]),
]


@pytest.mark.parametrize(
    "family", ["qwen2_vl", "qwen2_5_vl", pytest.param("qwen3_vl", marks=pytest.mark.emulated)]
)
def test_images_in_chunks(family):
    llm = engine(tiny_vision_model(family), **OPTIONS)
    check_pictures(llm, CASES, greedy(5))

    llm.llm_engine.reset_encoder_cache()
    assert not worker(llm).runner.sides[-1].encoded
    text, images = CASES[-1]  # the cached prefix ends inside the first image, or covers it
    (again,) = check_pictures(llm, [(text[:150], images[:1])], greedy(3))
    (whole,) = check_pictures(llm, [(text, images)], greedy(3))
    assert (again.num_cached_tokens, whole.num_cached_tokens) == (128, 256)
    check_pictures(llm, [(text, [A, B])], greedy(3))  # the same text around another image

    with ops.count_calls() as calls:
        check_pictures(llm, [("<image>", [noise(56, 56, seed=3)])], greedy(6))
    assert calls["npu_mrope"] == 2, "one for each layer in the prompt, and decoding replays"
    assert calls["npu_fused_infer_attention_score.out"] >= 4, "the tower's attention is ours too"


@pytest.mark.parametrize(
    ("options", "named"),
    [({"enable_mm_embeds": True}, "enable_mm_embeds"), ({"enable_lora": True}, "adapters")],
)
def test_refused_options(options, named):
    with pytest.raises(ValueError, match=named):
        EngineArgs(tiny_vision_model("qwen2_vl"), **options).create_engine_config()
