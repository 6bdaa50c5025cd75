"""The real OpenAI client against `vllm serve`, with no flag of ours."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

from tools.oracle import TOLERANCE, logits
from tools.server import serve
from tools.tiny import random_prompt, tiny_model

pytestmark = pytest.mark.emulated

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def client():
    compact = '{"backend": "xgrammar", "disable_any_whitespace": true}'
    flags = ["--structured-outputs-config", compact, "--max-num-seqs", "8"]
    tools = ["--enable-auto-tool-choice", "--tool-call-parser", "pythonic"]
    with serve(tiny_model(), *flags, *tools) as client:
        yield client


def test_completion_logprobs_match_transformers(client):
    prompt = random_prompt(140)
    extra = {"return_token_ids": True, "ignore_eos": True}
    (choice,) = client.completions.create(
        model="model", prompt=prompt, max_tokens=6, logprobs=1, seed=3, extra_body=extra
    ).choices
    rows = logits(tiny_model(), prompt + choice.token_ids).log_softmax(1)[len(prompt) - 1 :]
    expected = [row[token].item() for row, token in zip(rows, choice.token_ids, strict=False)]
    assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=max(TOLERANCE.values()))


def test_concurrent_streams_equal_whole_answers(client):
    def both(seed):
        ask = {"model": "model", "messages": HELLO, "max_tokens": 12, "seed": seed, "top_p": 0.9}
        ask["response_format"] = {"type": "text"}
        chunks = list(client.chat.completions.create(**ask, stream=True))
        whole = client.chat.completions.create(**ask).choices[0].message.content
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), whole

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(both, range(4)))
    assert all(streamed == whole for streamed, whole in answers)
    assert len(set(answers)) == 4


def test_response_format_and_named_tool(client):
    ask = {"model": "model", "messages": HELLO, "max_tokens": 100, "seed": 0}
    wanted = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
    message = client.chat.completions.create(**ask, response_format=wanted).choices[0].message
    jsonschema.validate(json.loads(message.content), SCHEMA)

    tool = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
    choice = {"type": "function", "function": {"name": "weather"}}
    reply = client.chat.completions.create(**ask, tools=[tool], tool_choice=choice)
    (call,) = reply.choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


@pytest.mark.parametrize(
    "extra",
    [
        {"watermarking": True},
        {"structured_outputs": {"json": {"type": "wombat"}}},
        {"allowed_token_ids": [10**6]},
    ],
)
def test_a_bad_request_gets_a_400_and_a_dropped_stream_harms_nobody(client, extra):
    ask = {"model": "model", "prompt": "a", "max_tokens": 500}
    with pytest.raises(openai.BadRequestError):
        client.completions.create(**ask, extra_body=extra)
    with client.completions.create(**ask, stream=True, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    assert client.completions.create(**ask | {"max_tokens": 1}).usage.completion_tokens == 1
