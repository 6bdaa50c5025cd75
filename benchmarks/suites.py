"""The benchmarks, as rows of trials. A trial is a contender's name and a workload."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from benchmarks import workloads
from benchmarks.contenders import HAS_BF16
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Row:
    name: str
    label: str
    trials: list[tuple[str, Workload]]
    fresh: bool = False  # each sample is a new process, timed from its start


def enters(contender: str, workload: Workload) -> bool:
    if contender.startswith("llama.cpp"):  # it is fed tokens, and never samples
        return not workload.sampling and not workload.decoding
    if contender == "vllm-cpu-bf16" and not HAS_BF16:
        # Half the bytes to read can win for one row at a time; more rows take minutes.
        return workload.batch == 1 and workload.new_tokens > 1
    return True


def race(name: str, work: Workload, contenders: list[str], model: str = "", title: str = "") -> Row:
    label = f"{work.batch} request{'s' * (work.batch > 1)}, {work.prompt_tokens}/{work.new_tokens}"
    label += ", top-p" * bool(work.sampling) + ", decoding only" * work.decoding
    trials = [(c + (model and f"+{model}"), work) for c in contenders if enters(c, work)]
    return Row(name, f"{title}: {label}" if title else label, trials)


RACES = {
    "single": Workload(1, 32, 128),
    "batch8": Workload(8, 128, 64),
    "batch32": Workload(32, 128, 64),
    "sampled": Workload(32, 128, 64, {"temperature": 0.8, "top_p": 0.9}),
    "prefill": Workload(1, 2048, 1),
}
SIZES = {
    "": [
        *(Workload(batch, 16, 32) for batch in (3, 17, 65, 128)),
        *(Workload(1, context, 64, decoding=True) for context in (16, 2000, 4000, 8000)),
        Workload(1, 8000, 1),
    ],
    "360m": [Workload(1, 32, 64), Workload(16, 64, 32)],
    "1.5b": [Workload(1, 16, 24), Workload(8, 32, 16), Workload(1, 512, 1)],
}
FAMILIES = {  # the title, the peer that can run it, and its workloads
    "moe": ("Experts", "vllm-cpu", [Workload(1, 32, 64), Workload(16, 64, 32)]),
    "mla": ("Latent attention", "vllm-cpu", [Workload(1, 32, 64), Workload(16, 64, 32)]),
    "window": ("Sliding window", "vllm-cpu", [Workload(1, 2048, 64)]),
    "embeddings": ("Embeddings", "vllm-cpu", [Workload(1, 32, 0), Workload(64, 128, 0)]),
    "images": ("Images", "transformers", [Workload(4, 64, 16, images=True)]),
}


def throughput(contenders: list[str]) -> list[Row]:
    return [race(name, workload, [*contenders, "limit"]) for name, workload in RACES.items()]


def profile(contenders: list[str]) -> list[Row]:
    """The races, and the rows of other suites that are nearest to their targets."""
    rows = [race(name, work, contenders, "profiled") for name, work in RACES.items()]
    others = {row.name: row for row in features([]) + families(["bf16"])}
    for name in ("lora1", "lora32", "suffix-editing", "eagle", "embeddings-2"):
        contender, work = others[name].trials[name != "embeddings-2"]  # ours, with the feature
        rows.append(Row(name, others[name].label, [(f"{contender}+profiled", work)]))
    return rows


def serve(contenders: list[str]) -> list[Row]:
    return [race("batch8", RACES["batch8"], contenders, "served")]


def sizes(contenders: list[str]) -> list[Row]:
    return [
        race(
            f"{model or '135m'}-{at}", work, [*contenders, "limit"], model, model.upper() or "135M"
        )
        for model, works in SIZES.items()
        for at, work in enumerate(works, 1)
    ]


def families(contenders: list[str]) -> list[Row]:
    return [
        race(f"{model}-{at}", work, [*contenders, peer], model, title)
        for model, (title, peer, works) in FAMILIES.items()
        for at, work in enumerate(works, 1)
    ]


def start(contenders: list[str]) -> list[Row]:
    return [Row("start", "", [(name, Workload(1, 16, 1)) for name in contenders], fresh=True)]


def memory(contenders: list[str]) -> list[Row]:
    """One process does these in turn, so each shows what it added to the peak."""
    scored = Workload(1, 8000, 1, {"prompt_logprobs": 1})
    works = {
        "few": ("128 requests, 16/16", Workload(128, 16, 16)),
        "many": ("then 1,024 more", Workload(1024, 16, 16)),
        "long": ("then a prompt of 8,000 tokens", replace(scored, sampling={})),
        "scored": ("then the same, with prompt logprobs", scored),
    }
    return [
        Row(name, label, [(f"{c}+small-cache", work) for c in contenders])
        for name, (label, work) in works.items()
    ]


def pair(
    name: str, label: str, work: Workload, engine: str = "", peer: bool = True, **changes: Any
) -> Row:
    """Our engine without a feature and with it, and then vLLM's CPU backend with it."""
    engine, changed = engine and f"+{engine}", replace(work, **changes)
    trials = [("bf16+360m" if "360m" in engine else "bf16", work), (f"bf16{engine}", changed)]
    return Row(name, label, trials + [(f"vllm-cpu{engine}", changed)] * peer)


def features(_: list[str]) -> list[Row]:
    one, many, prompt = Workload(1, 16, 128), Workload(32, 4, 48), Workload(1, 1024, 1)
    city = Workload(1, 0, 96, text=workloads.CITIES)
    cities, question = (
        replace(city, batch=32, new_tokens=48),
        replace(city, text=workloads.QUESTION),
    )
    texts = {
        "copying": Workload(1, 0, 128, text=workloads.COPYING),
        "editing": Workload(1, 0, 86, text=workloads.EDITING),
        "drafts miss": Workload(1, 0, 128, workloads.FRESH, text=workloads.STORY),
    }
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2}
    engines = {
        "float16": "float16",
        "w8a16": "W8A16",
        "w4a16": "W4A16",
        "static": "Static W8A8",
        "c8": "Static W8A8 with an int8 cache",
        "w4a8": "W4A8",
        "eager": "Eager",
        "invariant": "Batch-invariant",
    }
    return [
        pair("json1", "JSON schema, 1 request", city, schema=workloads.SCHEMA),
        pair("json32", "JSON schema, 32 requests", cities, schema=workloads.SCHEMA),
        pair("logprobs", "5 logprobs, 32 requests", many, sampling={"logprobs": 5}),
        pair("scores", "Prompt logprobs, 1024/1", prompt, sampling={"prompt_logprobs": 1}),
        pair("penalties", "Three penalties, 32 requests", many, sampling=penalties),
        pair("lora1", "LoRA, 1 request, 1 adapter", one, "lora", adapters=1),
        pair("lora32", "LoRA, 32 requests, 4 adapters", many, "lora", adapters=4),
        pair("lora-unused", "LoRA enabled but unused, 1 request", one, "lora"),
        *(
            pair(f"{name}-{kind.split()[-1]}", f"{name}, {kind}", text, name, name == "ngram")
            for name in ("ngram", "suffix")
            for kind, text in texts.items()
        ),
        pair("draft", "135M drafting for 360M", question, "360m+draft", peer=False),
        pair("eagle", "EAGLE, drafts miss", texts["drafts miss"], "eagle", peer=False),
        *(
            pair(f"{name}-{work.batch}", f"{title}, {size}", work, name, name == "float16")
            for name, title in engines.items()
            for size, work in (("1 request", one), ("32 requests", many))
        ),
    ]


class Suite(NamedTuple):
    rows: Callable[[list[str]], list[Row]]
    contenders: list[str]
    rounds: int


EVERYONE = ["bf16", "w8a8", "vllm-cpu", *["vllm-cpu-bf16"] * (not HAS_BF16), "llama.cpp"]
SUITES = {  # in the order of a whole run
    "throughput": Suite(throughput, EVERYONE, 5),
    "profile": Suite(profile, ["bf16", "w8a8"], 1),
    "serve": Suite(serve, ["bf16", "w8a8", "vllm-cpu"], 2),
    "features": Suite(features, [], 3),
    "families": Suite(families, ["bf16"], 3),
    "sizes": Suite(sizes, EVERYONE, 2),
    "start": Suite(start, ["bf16", "first", "vllm-cpu", "imports"], 3),
    "memory": Suite(memory, ["bf16"], 1),
}
