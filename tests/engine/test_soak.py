"""Ten minutes of 64 mixed clients against a server on loopback. SOAK_SECONDS shortens it."""

import asyncio
import json
import os
import random
import re
import shutil
import statistics
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil
import pytest

from tools.adapters import tiny_adapter
from tools.server import serve
from tools.tiny import random_prompt, tiny_model

pytestmark = pytest.mark.thorough

SECONDS = float(os.environ.get("SOAK_SECONDS", 600))
CLIENTS, PAUSE, PATIENCE = 64, 8.0, 180  # the longest pause and the longest wait, in seconds
NAMES = ["a", "b", "c", "d"]
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
OPTIONS = [
    {},
    {"n": 3, "seed": 1, "top_p": 0.9},
    {"logprobs": 3, "prompt_logprobs": 2},
    {"repetition_penalty": 1.3, "frequency_penalty": 2, "min_tokens": 1},
    {"temperature": 1e-7, "top_k": 5000, "logit_bias": {"5": 100}},
    {"allowed_token_ids": [2], "bad_words": ["!!"], "logprobs": 1},
    {"structured_outputs": {"json": SCHEMA}},
    {"structured_outputs": {"regex": "[a-f]{8}"}, "allowed_token_ids": [2]},
]
MALFORMED = [
    {"prompt": []},
    {"prompt": [10**9]},
    {"prompt": [-1]},
    {"prompt": [5] * 600},
    {"model": "nobody"},
    {"max_tokens": -1},
    {"temperature": "hot"},
    {"logprobs": 10**6},
    {"logit_bias": {"999999": 1}},
    {"stop_token_ids": [10**7], "min_tokens": 1},
    {"allowed_token_ids": []},
    {"allowed_token_ids": [2], "bad_words": ["!"]},
    {"structured_outputs": {"regex": "("}},
    {"structured_outputs": {"json": {"type": "wombat"}}},
    {"watermarking": True},
]


class Crowd:
    def __init__(self, session, adapters, broken):
        self.session, self.adapters, self.broken = session, adapters, broken
        self.end, self.seen = time.monotonic() + SECONDS, Counter()

    async def send(self, kind, path, expected, leave=False, **body):
        async with self.session.post(path, **body) as reply:
            text = (await (reply.content.readany() if leave else reply.read())).decode("latin-1")
            if leave:
                reply.close()
        assert reply.status in expected, (reply.status, text, body)
        assert reply.status != 200 or '"error"' not in text, (text, body)  # inside a stream
        self.seen[kind, reply.status] += 1

    async def ask(self, rng):
        body = {"model": rng.choice(["model"] * 4 + NAMES), "max_tokens": rng.randint(1, 24)}
        body["prompt"] = random_prompt(rng.choice([1, 9, 127, 128, 129, 300]), rng.randrange(20))
        good = {200} if body["model"] == "model" else {200, 404}  # it may just have been unloaded
        kind, path = rng.choice(["whole", "whole", "chat", "leave", "bad"]), "/v1/completions"
        if kind == "whole":
            await self.send(kind, path, good, json=body | rng.choice(OPTIONS))
        elif kind == "chat":
            body |= {"messages": [{"role": "user", "content": str(body.pop("prompt"))[:200]}]}
            await self.send(kind, "/v1/chat/completions", good, json=body | {"stream": True})
        elif kind == "leave":
            body |= {"max_tokens": 200, "ignore_eos": True, "stream": rng.random() < 0.5}
            with suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE if body["stream"] else rng.uniform(0, 0.1)):
                    await self.send(kind, path, good, leave=True, json=body)
        else:
            text = json.dumps(body | rng.choice(MALFORMED))
            text = text[: len(text) // 2] if rng.random() < 0.1 else text
            headers = {"Content-Type": "application/json"}
            await self.send(kind, path, {400, 404}, data=text, headers=headers)

    async def churn(self, rng):
        body, path = {"lora_name": rng.choice(NAMES)}, "/v1/load_lora_adapter"
        if (draw := rng.random()) < 0.2:
            await self.send("unload", "/v1/unload_lora_adapter", {200, 404}, json=body)
        else:
            folders, expected = (self.broken, {400, 404}) if draw < 0.5 else (self.adapters, {200})
            body |= {"lora_path": str(rng.choice(folders)), "load_inplace": True}
            await self.send("load", path, expected, json=body)

    async def client(self, number):
        rng = random.Random(number)
        while time.monotonic() < self.end:
            await (self.churn if number < 4 else self.ask)(rng)
            # Clients wake together on a common beat, so that the engine meets crowds and lulls.
            await asyncio.sleep(-time.monotonic() % (PAUSE / rng.choice([1, 2])))

    async def weigh(self):
        sizes = []
        while time.monotonic() < self.end:
            server = psutil.Process().children(recursive=True)
            sizes.append(sum(process.memory_info().rss for process in server))
            await asyncio.sleep(SECONDS / 100)
        return sizes

    async def metric(self, name):
        async with self.session.get("/metrics") as reply:
            return float(re.search(rf"^vllm:{name}\S* (\S+)$", await reply.text(), re.M)[1])


async def soak(address, adapters, broken):
    limits = {"timeout": aiohttp.ClientTimeout(total=PATIENCE)}
    limits["connector"] = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(address, **limits) as session:
        crowd = Crowd(session, adapters, broken)
        sizes, *_ = await asyncio.gather(crowd.weigh(), *map(crowd.client, range(CLIENTS)))
        await crowd.send("last", "/v1/completions", {200}, json={"model": "model", "prompt": "a"})
        for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
            assert await crowd.metric(name) == 0, name
        async with session.post("/reset_prefix_cache") as reply:  # only if every block is free
            assert await reply.json() == {"success": True}
        return crowd.seen, sizes, await crowd.metric("num_preemptions_total")


def test_soak(tmp_path):
    adapters = [tiny_adapter(seed=seed, r=4 + 4 * (seed % 2)).lora_path for seed in range(6)]
    cut = Path(shutil.copytree(adapters[0], tmp_path / "cut"))
    os.truncate(cut / "adapter_model.safetensors", 100)
    broken = [cut, tmp_path / "absent", tiny_adapter(r=32).lora_path]
    flags = "--enable-lora --max-loras 2 --max-model-len 512 --max-num-seqs 16"
    flags += " --max-num-batched-tokens 192 --num-gpu-blocks-override 16"
    switches = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with serve(tiny_model(), *flags.split(), **switches) as client:
        address = f"http://127.0.0.1:{client.base_url.port}"
        seen, sizes, preemptions = asyncio.run(soak(address, adapters, broken))

    fifth = len(sizes) // 5
    fifths = [statistics.median(sizes[at * fifth :][:fifth]) / 2**20 for at in range(5)]
    print(f"{sorted(seen.items())}\n{preemptions:.0f} preemptions; MiB by fifths: {fifths}")
    assert all(seen[kind, 200] for kind in ("whole", "chat", "leave", "load", "unload"))
    assert seen["bad", 400] and seen["load", 400] and preemptions
    assert fifths[4] - fifths[2] < 32  # the first two fifths load kernels and fill caches
