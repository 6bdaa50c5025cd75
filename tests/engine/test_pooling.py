"""Embeddings, classification and reranking agree with transformers."""

import openai
import pytest
import torch
import transformers
from vllm import PoolingParams
from vllm.config import PoolerConfig

from tools.oracle import TOLERANCE
from tools.server import serve
from tools.tiny import engine, random_prompt, tiny_model

pytestmark = pytest.mark.emulated

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
FEW_GRAPHS = {"compilation_config": {"cudagraph_capture_sizes": [8, 32]}, "max_model_len": 192}
FAMILIES = {
    "minilm-embeddings": ("bert", MINILM),
    "minilm-reranker": ("bert", RERANKER),
    "modernbert-window-embeddings": ("modernbert", {}),
    "qwen3-embeddings": ("qwen3", {}),
    "llama-classifier": ("llama", {}),
}
TEXTS = ["Hi", "A cat sleeps in the sun.", "Prices rose in May. " * 25, "What do cats eat?"]


def load(kind, model):
    return getattr(transformers, f"AutoModel{kind}").from_pretrained(model, dtype=torch.float32)


def agree(llm, got, expected):
    limit = TOLERANCE[llm.model_config.dtype]
    torch.testing.assert_close(torch.as_tensor(got).float(), expected.detach(), atol=limit, rtol=0)


def as_inputs(prompts):
    return [{"prompt_token_ids": prompt} for prompt in prompts]


def test_minilm_embeddings():
    llm, reference = engine(MINILM, **FEW_GRAPHS), load("", MINILM)
    for texts in (TEXTS, TEXTS[:1], TEXTS[1:2]):  # eagerly, then from each graph
        for output in llm.embed(texts, use_tqdm=False):
            mean = reference(torch.tensor([output.prompt_token_ids])).last_hidden_state[0].mean(0)
            scale = mean.norm().item()  # a unit vector's entries are too small to tell much
            agree(llm, scale * torch.tensor(output.outputs.embedding), mean)


def test_reranking():
    llm, reference = engine(RERANKER, **FEW_GRAPHS), load("ForSequenceClassification", RERANKER)
    words = transformers.AutoTokenizer.from_pretrained(RERANKER)
    for documents in (TEXTS, TEXTS[1:2], TEXTS[:1]):
        outputs = llm.score("Where is the cat?", documents, use_tqdm=False)
        for document, output in zip(documents, outputs, strict=True):
            pair = words("Where is the cat?", document, return_tensors="pt")
            agree(llm, output.outputs.score, reference(**pair).logits[0, 0])


def test_an_encoder_with_a_window():
    marks = {"pad_token_id": 0, "cls_token_id": 0, "sep_token_id": 1}
    shape = {"local_attention": 32, "head_dim": 32, "num_key_value_heads": 4}
    model = tiny_model("modernbert", head="", **marks, **shape)
    pooler = PoolerConfig(task="token_embed", use_activation=False)
    llm = engine(model, pooler_config=pooler, **FEW_GRAPHS)
    for lengths in ([1, 17, 150], [1], [25]):
        prompts = as_inputs(map(random_prompt, lengths))
        for output in llm.encode(prompts, pooling_task="token_embed", use_tqdm=False):
            states = load("", model)(torch.tensor([output.prompt_token_ids])).last_hidden_state
            agree(llm, output.outputs.data, states[0])


@pytest.mark.parametrize("kind", ["LAST", "MEAN"])
def test_a_decoder_embedder_in_chunks_and_from_the_prefix_cache(kind):
    model, options = tiny_model("qwen3"), FEW_GRAPHS | {"max_model_len": 512}
    pooler = PoolerConfig(seq_pooling_type=kind, use_activation=False)
    chunk = 32 if kind == "LAST" else 512  # vLLM gives a mean its whole prompt at once
    llm = engine(
        model, runner="pooling", pooler_config=pooler, max_num_batched_tokens=chunk, **options
    )
    stem = random_prompt(300)
    for prompts in ([stem, random_prompt(1), random_prompt(33)], [[*stem[:290], 7, 8]]):
        outputs = llm.embed(as_inputs(prompts), use_tqdm=False)
        for prompt, output in zip(prompts, outputs, strict=True):
            states = load("", model)(torch.tensor([prompt])).last_hidden_state[0]
            agree(llm, output.outputs.embedding, states[-1] if kind == "LAST" else states.mean(0))
    assert output.num_cached_tokens == (256 if kind == "LAST" else 0)


def test_token_vectors_outlive_their_chunks():
    model, options = tiny_model("qwen3"), FEW_GRAPHS | {"max_num_batched_tokens": 32}
    pooler = PoolerConfig(task="token_embed", use_activation=False)
    llm = engine(model, runner="pooling", pooler_config=pooler, **options)
    prompts = [random_prompt(100), random_prompt(7)]
    outputs = llm.encode(as_inputs(prompts), pooling_task="token_embed", use_tqdm=False)
    for prompt, output in zip(prompts, outputs, strict=True):
        states = load("", model)(torch.tensor([prompt])).last_hidden_state[0]
        agree(llm, output.outputs.data, states)


def test_classification():
    model = tiny_model(head="ForSequenceClassification", num_labels=3, pad_token_id=0)
    llm = engine(model, enforce_eager=True)
    prompts = [random_prompt(length) for length in (1, 50, 400)]
    plain, raw = (PoolingParams(use_activation=flag) for flag in (True, False))
    outputs = llm.classify(as_inputs(prompts), pooling_params=[plain, raw, plain], use_tqdm=False)
    for index, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
        logits = load("ForSequenceClassification", model)(torch.tensor([prompt])).logits[0]
        agree(llm, output.outputs.probs, logits if index == 1 else logits.softmax(0))


@pytest.mark.thorough
def test_the_server_embeds_and_reranks():
    few = '--compilation-config={"cudagraph_capture_sizes": [8]}'
    with serve(MINILM, few) as client:
        with pytest.raises(openai.BadRequestError):
            client.embeddings.create(model="model", input="word " * 1000)
        served = [
            row.embedding for row in client.embeddings.create(model="model", input=TEXTS).data
        ]
    llm = engine(MINILM, **FEW_GRAPHS)
    offline = [output.outputs.embedding for output in llm.embed(TEXTS, use_tqdm=False)]
    assert torch.cosine_similarity(torch.tensor(served), torch.tensor(offline)).min() > 0.999
    with serve(RERANKER, few) as client:
        body = {"model": "model", "query": "Where does the cat sleep?", "documents": TEXTS}
        assert client.post("/rerank", body=body, cast_to=object)["results"][0]["index"] == 1
