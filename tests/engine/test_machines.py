"""Ranks that other launchers start, as on several machines. Here all are on loopback."""

import multiprocessing
import os
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tools.oracle import TOLERANCE, check, generate, greedy, logits
from tools.server import serve
from tools.tiny import engine, random_prompt, tiny_model

pytestmark = pytest.mark.thorough
PROMPTS = [random_prompt(length) for length in (1, 7, 130, 300)]
GRAPHS = {"compilation_config": {"cudagraph_capture_sizes": [4]}}


def on_two_ray_nodes(model):
    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    small = {"num_cpus": 1, "resources": {"NPU": 1}, "object_store_memory": 80 << 20}
    cluster = ray.init("local", include_dashboard=False, _temp_dir=os.environ["HOME"], **small)
    assert cluster["node_ip_address"] == "127.0.0.1"
    ports = {"node_manager_port": 0, "min_worker_port": 0, "max_worker_port": 0}
    ports |= {"dashboard_agent_listen_port": None, "include_log_monitor": False}
    Node(RayParams(gcs_address=cluster["gcs_address"], **small, **ports), head=False)

    llm = engine(model, tensor_parallel_size=2, distributed_executor_backend="ray", **GRAPHS)
    check(llm, PROMPTS)
    places = llm.collective_rpc(lambda _: (ray.get_runtime_context().get_node_id(), os.getpid()))
    assert len({node for node, _ in places}) == 2
    workers = [psutil.Process(pid) for _, pid in places]
    workers[1].kill()
    with pytest.raises(RuntimeError):
        generate(llm, PROMPTS, greedy())
    assert not psutil.wait_procs(workers, timeout=60)[1]


def test_ray(tmp_path_factory, monkeypatch):
    # Even with statistics off, Ray asks the cloud's metadata addresses who runs the machine unless
    # its home has this file, and reports to its makers unless `ray.init` started the cluster.
    home = tmp_path_factory.mktemp("r")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    monkeypatch.setenv("XDG_CACHE_HOME", os.getenv("XDG_CACHE_HOME") or f"{Path.home()}/.cache")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, loopback only
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        driver = psutil.Process(pool.submit(os.getpid).result())
        try:
            pool.submit(on_two_ray_nodes, tiny_model()).result(900)
        finally:
            for process in [*driver.children(recursive=True), driver]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def test_two_nodes_without_ray():
    flags = ["--pipeline-parallel-size=2", "--nnodes=2", "--master-port", free_port()]
    flags += ["--dtype=float32", "--max-model-len=512", "--max-num-seqs=2"]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", tiny_model(), *flags]
    with subprocess.Popen([*command, "--node-rank=1", "--headless"]) as second:
        try:
            with serve(tiny_model(), *flags) as client:
                options = {"max_tokens": 1, "temperature": 0, "logprobs": 0}
                answer = client.completions.create(model="model", prompt=PROMPTS[3], **options)
        finally:
            second.terminate()
    expected = logits(tiny_model(), PROMPTS[3])[-1].log_softmax(0)
    error = answer.choices[0].logprobs.token_logprobs[0] - expected.max()
    assert abs(error) <= TOLERANCE[expected.dtype]


LAUNCHED = f"""
import sys
from tools import oracle, tiny
options = dict(tensor_parallel_size=2, distributed_executor_backend="external_launcher")
oracle.check(tiny.engine(sys.argv[1], **options, **{GRAPHS}), {PROMPTS})
"""


def test_an_external_launcher():
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    command = [sys.executable, "-c", LAUNCHED, tiny_model()]
    ranks = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [process.wait(600) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
