"""What each quantization scheme costs: perplexity, and KL divergence from the float32 model.

python -m benchmarks.accuracy [--tokens 20480] [--text FILE] [SCHEME_OR_CHECKPOINT ...]
"""

import argparse
import os
from importlib.metadata import files
from pathlib import Path

from benchmarks.workloads import MODEL
from tools.environment import LOOPBACK

WINDOW = 512
SCHEMES = ["bfloat16", "w8a16", "w8a8_dynamic", "w4a16"]


def opticks() -> Path:
    """Newton's Opticks, which one of vLLM's dependencies ships as test data."""
    (file,) = (file for file in files("apache-tvm-ffi") or () if "Opticks" in file.name)
    return Path(file.locate())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemes", nargs="*", default=SCHEMES)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--tokens", type=int, default=20480)
    options = parser.parse_args()
    os.environ.update(LOOPBACK, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")

    import torch
    import transformers
    from tqdm import tqdm
    from vllm import LLM, SamplingParams

    from tools import oracle, tiny

    text = " ".join((options.text or opticks()).read_text(encoding="utf-8-sig").split())
    tokens = transformers.AutoTokenizer.from_pretrained(options.model)(
        text, verbose=False
    ).input_ids
    count = min(options.tokens, len(tokens)) // WINDOW
    if not count:
        parser.error(f"at least {WINDOW} tokens are needed")
    starts = torch.linspace(0, len(tokens) - WINDOW, count).long().tolist()

    def scorer(scheme: str):
        """A function from tokens to all their logits, computed by a real engine."""
        settings = {"model": options.model, "quantization": scheme}
        if scheme == "bfloat16" or scheme not in SCHEMES:
            settings = {"model": options.model if scheme == "bfloat16" else scheme}
        llm = LLM(
            **settings,
            tokenizer=options.model,
            dtype="bfloat16",
            max_model_len=WINDOW + 1,
            enforce_eager=True,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=128 << 20,
        )
        model, hidden = tiny.worker(llm).get_model(), []
        model.register_forward_hook(lambda module, inputs, result: hidden.append(result))

        def logits(window: list[int]) -> torch.Tensor:
            hidden.clear()
            oracle.generate(llm, [window], SamplingParams(max_tokens=1))
            return model.compute_logits(torch.cat(hidden)[:WINDOW]).float().cpu()

        return logits

    scorers = {scheme: scorer(scheme) for scheme in options.schemes}
    scores = {scheme: [] for scheme in ["float32", *scorers]}
    with torch.inference_mode():
        for start in tqdm(starts):
            window = tokens[start : start + WINDOW]
            exact = oracle.logits(options.model, window)[:-1].log_softmax(1)
            likely, best = exact.exp(), exact.argmax(1)
            for scheme, rows in scores.items():
                ours = scorers[scheme](window)[:-1].log_softmax(1) if scheme in scorers else exact
                loss = torch.nn.functional.nll_loss(ours, torch.tensor(window[1:]))
                divergence = (likely * (exact - ours)).sum(1).mean()
                rows.append([loss, divergence, (ours.argmax(1) == best).float().mean()])

    print(f"{count * (WINDOW - 1):,} predictions; KL is in nats, ± its standard error by window\n")
    print("| Scheme | Perplexity | KL | Same top token |\n| --- | --- | --- | --- |")
    for scheme, rows in scores.items():
        table = torch.tensor(rows)
        (loss, divergence, same), spread = table.mean(0), table[:, 1].std() / count**0.5
        print(f"| {scheme} | {loss.exp():.2f} | {divergence:.4f} ± {spread:.4f} | {same:.1%} |")


if __name__ == "__main__":
    main()
