"""Run `vllm serve` on loopback for the length of a `with` block."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import openai

from tools.environment import IN_PROCESS, LOOPBACK

START_SECONDS = 600


@contextmanager
def serve(model: str, *flags: str, **environment: str) -> Iterator[openai.OpenAI]:
    """Yields a client. The model is served under the name "model"."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    command += ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", "model"]
    variables = {k: v for k, v in os.environ.items() if k not in IN_PROCESS}
    variables |= environment | LOOPBACK
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=variables, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not answers(client):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("vllm serve did not start")
                time.sleep(0.5)
            yield client
        finally:
            server.terminate()
            server.wait()
            log.seek(0)
            print(log.read()[-8000:], file=sys.stderr)


def answers(client: openai.OpenAI) -> bool:
    with suppress(openai.APIConnectionError):
        return bool(client.models.list().data)
    return False
