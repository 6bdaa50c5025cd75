"""Run each contender in a process of its own, and let them take turns."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.suites import Row
from tools.cells import ROOT
from tools.environment import LOOPBACK

LOGS = ROOT / "_build/benchmarks"


class Process:
    """A contender that is stopped between its turns, so that its idle threads cannot spin."""

    def __init__(self, contender: Contender, log: Path) -> None:
        self.log = log
        self.connection, theirs = Pipe()
        # Thread and vLLM settings left in the shell would tune one contender and not another.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "VLLM_"))}
        environment = {**inherited, **LOOPBACK, **contender.variables}
        environment |= {
            "LD_PRELOAD": contender.preloaded(),
            "PYTHONPATH": str(ROOT),
            "PATH": f"{contender.home / 'bin'}:{os.environ['PATH']}",
        }
        module = f"benchmarks.workers.{contender.worker}"
        with theirs, log.open("w") as output:
            self.process = subprocess.Popen(
                [contender.home / "bin/python", "-m", module, str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.connection.send(contender.options)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def answer(self) -> Any:
        with contextlib.suppress(EOFError, ConnectionError):
            while self.process.poll() is None:
                if self.connection.poll(1):
                    reply = self.connection.recv()
                    self.signal(signal.SIGSTOP)
                    os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
                    return reply
        ending = "\n".join(self.log.read_text(errors="replace").splitlines()[-15:])
        raise SystemExit(f"{self.log.stem} failed. {self.log} ends:\n{ending}")

    def ask(self, question: Any) -> Any:
        self.signal(signal.SIGCONT)
        with contextlib.suppress(ConnectionError):  # answer() says why it has gone
            self.connection.send(question)
        return self.answer()

    def close(self) -> None:
        """Ask first, so that vLLM frees its shared memory."""
        self.signal(signal.SIGTERM)
        self.signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.signal(signal.SIGKILL)
        self.process.wait()


@contextlib.contextmanager
def started(names: list[str]) -> Iterator[tuple[dict[str, Process], dict[str, Any]]]:
    """The running contenders, and the versions that each reports."""
    LOGS.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        processes = {}
        for name in names:
            if CONTENDERS[name].is_peer:
                peers.install(CONTENDERS[name].home)
            processes[name] = Process(CONTENDERS[name], LOGS / f"{name}.log")
            stack.callback(processes[name].close)
        print(f"Starting {', '.join(names)}; their logs are in {LOGS}", flush=True)
        yield processes, {name: process.answer() for name, process in processes.items()}


def measure(rows: list[Row], rounds: int) -> dict[str, Any]:
    """Every trial's samples. Each round visits every row, so a busy minute spoils one sample."""
    names = list(dict.fromkeys(name for row in rows for name, _ in row.trials))
    samples: list[list[list[dict[str, float]]]] = [[[] for _ in row.trials] for row in rows]
    began = time.monotonic()
    with started(names) as (processes, versions):
        for turn in range(rounds):
            for row, row_samples in zip(rows, samples, strict=True):
                trials = list(zip(row.trials, row_samples, strict=True))
                for (name, workload), taken in trials[:: -1 if turn % 2 else 1]:
                    taken.append(processes[name].ask(workload))
                    print(
                        f"{time.monotonic() - began:4.0f} s  round {turn + 1}  {row.name:15} "
                        f"{name:15} {taken[-1]['rate']:8.1f} tokens/s",
                        flush=True,
                    )
    return {
        "rounds": rounds,
        "contenders": {name: describe(CONTENDERS[name], versions[name]) for name in names},
        "rows": [
            {
                "label": row.label,
                "trials": [
                    {"contender": name, "samples": taken}
                    for (name, _), taken in zip(row.trials, row_samples, strict=True)
                ],
            }
            for row, row_samples in zip(rows, samples, strict=True)
        ],
    }


def describe(contender: Contender, versions: dict[str, str]) -> dict[str, Any]:
    return {
        "label": contender.label,
        "peer": contender.is_peer,
        "versions": versions,
        "options": {key: value for key, value in contender.options.items() if key != "client"},
        "variables": contender.variables,
        "preload": contender.preload,
    }
