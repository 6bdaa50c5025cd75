"""Tiny vision-language models, pictures to show them, and transformers as their judge."""

import tempfile
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from vllm import LLM, RequestOutput, SamplingParams

from tools.oracle import TOLERANCE, worst_error
from tools.tiny import SHAPE, VOCAB, introduce, randomize, scratch, tokenizer

MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
TOWER = {"depth": 2, "num_heads": 2, "patch_size": 14, "initializer_range": 0.08}
HEAD_80 = {"hidden_size": 160, "intermediate_size": 128, "out_hidden_size": 256}
TOWERS: dict[str, dict[str, Any]] = {
    "qwen2_vl": {"embed_dim": 160, "hidden_size": 256},
    "qwen2_5_vl": HEAD_80 | {"fullatt_block_indexes": [1]},
    "qwen3_vl": HEAD_80 | {"deepstack_visual_indexes": [0], "num_position_embeddings": 64},
}


@cache
def tiny_vision_model(family: str) -> str:
    words = tokenizer()
    words.add_special_tokens({"additional_special_tokens": MARKS})
    names = ("vision_start", "image", "vision_end", "video")
    ids = {f"{name}_token_id": VOCAB + index for index, name in enumerate(names)}
    rope = ROPE | ({"mrope_interleaved": True} if family == "qwen3_vl" else {})
    text = SHAPE | {"vocab_size": len(words), "hidden_size": 256, "rope_parameters": rope}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=TOWER | TOWERS[family], **ids
    )
    folder = tempfile.mkdtemp(prefix=family, dir=scratch())
    randomize(transformers.AutoModelForImageTextToText, config).save_pretrained(folder)

    size = {"shortest_edge": 56 * 56, "longest_edge": 224 * 224}
    third = family == "qwen3_vl"
    films = transformers.Qwen3VLVideoProcessor if third else transformers.Qwen2VLVideoProcessor
    transformers.PROCESSOR_MAPPING[type(config)](
        image_processor=transformers.Qwen2VLImageProcessor(size=size),
        video_processor=films(size=size, patch_size=14),
        tokenizer=words,
    ).save_pretrained(folder)
    introduce(folder)
    return folder


def noise(width: int, height: int, seed: int = 0) -> Image.Image:
    """Coloured blotches, so that no two patches are alike."""
    blotches = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize((width, height))


@cache
def reference(model: str) -> tuple[Any, Any]:
    network = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    return network, transformers.AutoProcessor.from_pretrained(model)


def seeing(model: str, text: str, images: Sequence[Image.Image], **options: Any) -> Any:
    """transformers' prompt for this text, and its model with these images in view."""
    network, processor = reference(model)
    inputs = dict(processor(text=text, images=list(images) or None, return_tensors="pt", **options))
    prompt = inputs.pop("input_ids")[0].tolist()
    del inputs["attention_mask"]
    kinds = inputs.pop("mm_token_type_ids", None)

    def forward(ids: torch.Tensor) -> Any:
        if kinds is None:
            return network(ids, **inputs)
        padded = torch.nn.functional.pad(kinds, (0, ids.shape[1] - len(prompt)))
        return network(ids, mm_token_type_ids=padded, **inputs)

    return prompt, forward


def check_pictures(
    llm: LLM, cases: Sequence[tuple[str, Sequence[Image.Image]]], params: SamplingParams
) -> list[RequestOutput]:
    """Generate from texts in which <image> stands for each image, and judge every logprob."""
    cases = [(text.replace("<image>", "".join(MARKS[:3])), images) for text, images in cases]
    prompts: Any = [
        {"prompt": text, "multi_modal_data": {"image": images} if images else None}
        for text, images in cases
    ]
    outputs = llm.generate(prompts, params, use_tqdm=False)
    for case, output in zip(cases, outputs, strict=True):
        prompt, network = seeing(llm.model_config.model, *case)
        assert output.prompt_token_ids == prompt
        error = worst_error(network, output)
        assert error <= TOLERANCE[llm.model_config.dtype], f"off by {error:.2g} for {case[0]}"
    return outputs
