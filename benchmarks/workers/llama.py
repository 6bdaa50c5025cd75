"""llama.cpp through its batch interface. It is fed tokens, and spends nothing on sampling."""

import json
import re
import time
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from safetensors.numpy import load_file

from benchmarks.models import stored
from benchmarks.peers import CACHE
from benchmarks.workers import Measure, timed, work
from benchmarks.workloads import Workload


def write_gguf(model: str, weights: str, path: Path) -> None:
    """Convert a Llama checkpoint, without its tokenizer."""
    config = json.loads(stored(model, "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path.with_suffix(".partial"), "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(stored(model, "model.safetensors")).items():
        tensor = tensor.astype(np.float32)
        if re.search(r"\.[qk]_proj\.", name):  # llama.cpp rotates neighbours, not halves
            halves = tensor.reshape(-1, 2, head_size // 2, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        kind = gguf.GGMLQuantizationType[weights if tensor.ndim == 2 else "F32"]
        writer.add_tensor(
            names.get_name(name, (".weight",)), gguf.quantize(tensor, kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.with_suffix(".partial").rename(path)


class Llama:
    def __init__(self, model: str, weights: str, threads: int, flash_attention: bool) -> None:
        path = CACHE / f"{Path(model).name}-{weights}.gguf"
        if not path.exists():
            write_gguf(model, weights, path)
        llama_cpp.llama_backend_init()
        loading = llama_cpp.llama_model_default_params()
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), loading)
        vocabulary = llama_cpp.llama_model_get_vocab(self.model)
        self.vocabulary_size = llama_cpp.llama_vocab_n_tokens(vocabulary)
        self.threads, self.flash_attention = threads, flash_attention
        self.contexts: dict[tuple[int, int], object] = {}

    def context(self, workload: Workload):
        """An empty cache sized for this batch, as a user would size it."""
        size = workload.batch, -(-(workload.prompt_tokens + workload.new_tokens) // 256) * 256
        if size not in self.contexts:
            settings = llama_cpp.llama_context_default_params()
            settings.n_seq_max = workload.batch
            settings.n_ctx = settings.n_batch = size[0] * size[1]
            settings.n_threads = settings.n_threads_batch = self.threads
            settings.flash_attn_type = int(self.flash_attention)
            self.contexts[size] = llama_cpp.llama_init_from_model(self.model, settings)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.contexts[size]), False)
        return self.contexts[size]

    def feed(self, context, sequences: list[list[int]], position: int) -> None:
        """One step. It computes logits for the last token of each sequence."""
        batch = llama_cpp.llama_batch_init(sum(map(len, sequences)), 0, 1)
        for sequence, tokens in enumerate(sequences):
            for offset, token in enumerate(tokens):
                at = batch.n_tokens
                batch.token[at], batch.pos[at] = token, position + offset
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
                batch.logits[at] = offset == len(tokens) - 1
                batch.n_tokens += 1
        status = llama_cpp.llama_decode(context, batch)
        assert status == 0, f"llama_decode returned {status}"
        llama_cpp.llama_synchronize(context)
        llama_cpp.llama_batch_free(batch)

    def run(self, workload: Workload) -> float:
        context = self.context(workload)
        prompts, began = workload.random_prompts(self.vocabulary_size), time.perf_counter()
        self.feed(context, prompts, 0)
        for step in range(workload.new_tokens - 1):
            fed = [[prompt[step % len(prompt)]] for prompt in prompts]
            self.feed(context, fed, workload.prompt_tokens + step)
        return began


def start(**options) -> Measure:
    return timed(Llama(**options).run)


if __name__ == "__main__":
    work(start, "llama-cpp-python")
