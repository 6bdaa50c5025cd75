"""Variables for the project's own runs of vLLM: notebooks, tests, the demo and benchmarks."""

# Left alone, vLLM probes an outside address to learn its own and posts usage statistics.
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}

# A fifth of the time that vLLM takes to import goes to the garbage collector, which finds little.
GC_THRESHOLD = 200_000

IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}

QUIET = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DISABLE": "1",
}
