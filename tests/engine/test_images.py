"""Models that read images agree with transformers, wherever a chunk ends."""

import base64
import io

import numpy as np
import openai
import pytest
import torch
from PIL import Image
from vllm import EngineArgs

from ascend_ref import ops
from tools.oracle import TOLERANCE, generate, greedy, logits, worst_error
from tools.pictures import MARKS, check_pictures, noise, reference, seeing, tiny_vision_model
from tools.server import serve
from tools.tiny import engine, random_prompt, worker

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FAMILIES = {
    "smolvlm-256m": ("idefics3", SMOLVLM),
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


@pytest.mark.emulated
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_images_in_chunks(family):
    llm = engine(tiny_vision_model(family), **OPTIONS)
    check_pictures(llm, CASES, greedy(5))

    llm.llm_engine.reset_encoder_cache()
    assert not worker(llm).runner.sides[0].encoded
    text, images = CASES[-1]  # the cached prefix ends inside the first image, or covers it
    (again,) = check_pictures(llm, [(text[:150], images[:1])], greedy(3))
    (whole,) = check_pictures(llm, [(text, images)], greedy(3))
    assert (again.num_cached_tokens, whole.num_cached_tokens) == (128, 256)
    check_pictures(llm, [(text, [A, B])], greedy(3))  # the same text around another image

    with ops.count_calls() as calls:
        check_pictures(llm, [("<image>", [noise(56, 56, seed=3)])], greedy(6))
    assert calls["npu_mrope"] == 2, "one for each layer in the prompt, and decoding replays"
    assert calls["npu_fused_infer_attention_score.out"] >= 4, "the tower's attention is ours too"


def test_preemption_and_speculation_with_images():
    ngram = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    tight = {"num_gpu_blocks_override": 4, "max_model_len": 256, "disable_log_stats": False}
    ngram |= {"prompt_lookup_max": 2}
    llm = engine(tiny_vision_model("qwen2_vl"), speculative_config=ngram, **OPTIONS, **tight)
    cases = [
        (letter * 85 + "<image>", [image]) for letter, image in zip("abc", (A, B, A), strict=True)
    ]
    check_pictures(llm, cases, greedy(40))
    assert next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions") > 0


def test_a_video():
    llm = engine(model := tiny_vision_model("qwen2_vl"), **OPTIONS)
    frames = np.stack([np.array(noise(112, 112, seed)) for seed in range(4)])
    text = f"What happens in {MARKS[0]}{MARKS[3]}{MARKS[2]}?"
    request = {"prompt": text, "multi_modal_data": {"video": frames}}
    (output,) = llm.generate(request, greedy(4), use_tqdm=False)
    prompt, network = seeing(model, text, [], videos=[frames])
    assert output.prompt_token_ids == prompt
    assert worst_error(network, output) <= TOLERANCE[llm.model_config.dtype]


def test_the_language_model_alone():
    llm = engine(model := tiny_vision_model("qwen2_vl"), language_model_only=True, **OPTIONS)
    (output,) = generate(llm, [random_prompt(70)], greedy(4))
    assert worst_error(reference(model)[0], output) <= TOLERANCE[llm.model_config.dtype]


def as_part(png):
    url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def as_png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("float16", marks=pytest.mark.emulator_only)]
)
def test_smolvlm_through_the_chat_api(dtype):
    """Each image is one tile of 64 tokens and a step has 48, so every image meets a boundary."""
    images = [Image.new("RGB", (300, 300), "red"), noise(400, 250)]
    question = {"type": "text", "text": "What colour is the first image?"}
    flags = [f"--dtype={dtype}", "--max-num-batched-tokens=48", "--max-model-len=512"]
    flags += ["--max-num-seqs=2", '--mm-processor-kwargs={"do_image_splitting": false}']
    with serve(SMOLVLM, *flags) as client:

        def ask(pngs):
            messages = [{"role": "user", "content": [*map(as_part, pngs), question]}]
            options = {"temperature": 0, "max_tokens": 6, "logprobs": True}
            extras = {"return_token_ids": True}
            return client.chat.completions.create(
                model="model", messages=messages, extra_body=extras, **options
            )

        with pytest.raises(openai.BadRequestError):
            ask([as_png(images[1])[:200]])
        answer = ask(map(as_png, images))

    chat = [{"role": "user", "content": [{"type": "image"}] * 2 + [question]}]
    text = reference(SMOLVLM)[1].apply_chat_template(chat, add_generation_prompt=True)
    prompt, network = seeing(SMOLVLM, text, images, do_image_splitting=False)
    (choice,) = answer.choices
    assert answer.prompt_token_ids == prompt
    assert "red" in choice.message.content.lower()
    rows = logits(network, prompt + choice.token_ids).log_softmax(1)[len(prompt) - 1 :]
    for row, token, entry in zip(rows, choice.token_ids, choice.logprobs.content, strict=False):
        assert abs(entry.logprob - row[token]) <= TOLERANCE[getattr(torch, dtype)]


@pytest.mark.parametrize(
    ("options", "named"),
    [({"enable_mm_embeds": True}, "enable_mm_embeds"), ({"enable_lora": True}, "adapters")],
)
def test_refused_options(options, named):
    with pytest.raises(ValueError, match=named):
        EngineArgs(tiny_vision_model("qwen2_vl"), **options).create_engine_config()
