"""The real OpenAI client against `vllm serve`, with no flag of ours."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import jsonschema
import openai
import pytest

from tools.oracle import TOLERANCE, logits
from tools.server import serve
from tools.tiny import random_prompt, scratch, tiny_model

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
    controls = ["--enable-sleep-mode", "--weight-transfer-config", '{"backend": "file"}']
    controls += ["--enable-lora", "--cudagraph-capture-sizes", "4"]
    traces = {"profiler": "torch", "torch_profiler_dir": str(scratch() / "served")}
    controls += ["--profiler-config", json.dumps(traces | {"torch_profiler_with_stack": False})]
    switches = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with serve(tiny_model(), *flags, *tools, *controls, **switches) as client:
        yield client


def assert_serves(client, model):
    prompt = random_prompt(140)
    extra = {"return_token_ids": True, "ignore_eos": True}
    (choice,) = client.completions.create(
        model="model", prompt=prompt, max_tokens=6, logprobs=1, seed=3, extra_body=extra
    ).choices
    rows = logits(model, prompt + choice.token_ids).log_softmax(1)[len(prompt) - 1 :]
    expected = [row[token].item() for row, token in zip(rows, choice.token_ids, strict=False)]
    assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=max(TOLERANCE.values()))


def test_completion_logprobs_match_transformers(client):
    assert_serves(client, tiny_model())


def call(client, path, status=200, verb="POST", **body):
    reply = httpx.request(
        verb, str(client.base_url.join(path)), json=body, timeout=120, trust_env=False
    )
    assert reply.status_code == status, reply.text
    return reply


def test_a_round_of_reinforcement_learning(client):
    trained = tiny_model(seed=1)
    baseline = call(client, "/weight_checker", action="checksum").json()["checksums"]
    call(client, "/sleep?level=2")
    call(client, "/wake_up?tags=weights")
    assert call(client, "/is_sleeping", verb="GET").json() == {"is_sleeping": True}
    call(client, "/start_weight_update")
    call(client, "/update_weights", update_info={"path": f"{trained}/model.safetensors"})
    call(client, "/finish_weight_update")
    call(client, "/wake_up?tags=kv_cache")
    assert_serves(client, trained)

    call(client, "/sleep?level=1")
    call(client, "/wake_up")
    call(client, "/collective_rpc", method="reload_weights")
    assert call(client, "/weight_checker", action="checksum").json()["checksums"] == baseline
    call(client, "/health_generate", verb="GET")
    assert_serves(client, tiny_model())


def test_a_profile(client):
    call(client, "/start_profile")
    client.completions.create(model="model", prompt="a", max_tokens=2)
    call(client, "/stop_profile")
    assert list((scratch() / "served").glob("*rank0*"))


def test_a_bad_adapter_is_the_clients_fault(client, tmp_path):
    body = {"lora_name": "bad", "lora_path": str(tmp_path)}
    call(client, "/v1/load_lora_adapter", 404, **body)
    (tmp_path / "adapter_config.json").write_text("{")
    error = call(client, "/v1/load_lora_adapter", 400, **body).json()["error"]
    assert error["code"] == 400 and "adapter_config.json is not JSON" in error["message"]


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
