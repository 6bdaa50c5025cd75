"""Any vLLM backend behind `vllm serve`, loaded by `vllm bench serve` on 127.0.0.1."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.workers import Measure, work
from benchmarks.workloads import Workload

HOST = "127.0.0.1"
WAVES = 4  # requests sent, as a multiple of those in flight


def flags(**options: Any) -> list[str]:
    spelled = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            spelled.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            spelled.append(f"--{flag}={value}")
    return spelled


def is_healthy(port: int) -> bool:
    connection = http.client.HTTPConnection(HOST, port)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except ConnectionError:
        return False
    finally:
        connection.close()


def start(model: str, client: str, **options: Any) -> Measure:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    server = subprocess.Popen(["vllm", "serve", model, *flags(host=HOST, port=port, **options)])
    while not is_healthy(port):
        if server.poll() is not None:
            raise SystemExit("the server ended before it was ready")
        time.sleep(0.5)

    def measure(workload: Workload) -> dict[str, float]:
        requests = WAVES * workload.batch
        with tempfile.NamedTemporaryFile(suffix=".json") as saved:
            arguments = flags(
                model=model,
                host=HOST,
                port=port,
                dataset_name="random",
                random_input_len=workload.prompt_tokens,
                random_output_len=workload.new_tokens,
                num_prompts=requests,
                max_concurrency=workload.batch,
                num_warmups=1,
                temperature=0,
                ignore_eos=True,
                disable_tqdm=True,
                save_result=True,
                result_filename=saved.name,
            )
            environment = {**os.environ, "LD_PRELOAD": ""}  # the same client for every server
            subprocess.run([client, "bench", "serve", *arguments], env=environment, check=True)
            result = json.loads(Path(saved.name).read_text())
        assert result["total_output_tokens"] == requests * workload.new_tokens, result
        return {
            "rate": result["output_throughput"],
            "first_token_ms": result["median_ttft_ms"],
            "first_token_p99_ms": result["p99_ttft_ms"],
            "next_token_ms": result["median_itl_ms"],
            "next_token_p99_ms": result["p99_itl_ms"],
        }

    return measure


if __name__ == "__main__":
    work(start, "vllm", "torch")
