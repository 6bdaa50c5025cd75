"""The benchmarks' arithmetic, turn-taking and pages. Nothing here judges a speed."""

import json
import shutil

import psutil
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import harness, report
from benchmarks.contenders import CONTENDERS, Contender, contender
from benchmarks.suites import SUITES, Row
from benchmarks.workers.limit import Cost
from benchmarks.workloads import Workload
from tools.cells import ROOT


def test_the_limit_counts_the_operations_that_torch_does():
    config = transformers.LlamaConfig(
        vocab_size=300,
        hidden_size=96,
        intermediate_size=160,
        num_hidden_layers=3,
        num_attention_heads=6,
        num_key_value_heads=2,
        attn_implementation="eager",
    )
    model = transformers.LlamaForCausalLM(config)
    cache = model(torch.zeros(1, 40, dtype=torch.long)).past_key_values
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 1, dtype=torch.long), past_key_values=cache)
    counted = Cost.of(config.to_dict()).operations(cached=40, new=1)
    assert counted == pytest.approx(counter.get_total_flops(), abs=32)  # RoPE's angles


def test_a_contender_is_suspended_between_turns_and_gone_afterwards():
    with harness.Field() as field:
        field.start(["limit"])
        processes = field.running
        watched = psutil.Process(processes["limit"].process.pid)
        for _ in range(2):
            sample = processes["limit"].ask(Workload(1, 4, 4))
            assert 0 < sample["rate"] <= 1.001 * 1000 / sample["read_ms"]
            assert watched.status() == psutil.STATUS_STOPPED
    assert not watched.is_running()


def test_a_contender_that_fails_is_shown_and_stops_nothing(monkeypatch):
    monkeypatch.setitem(CONTENDERS, "broken", Contender("broken", "absent", {"model": ""}))
    rows = [Row(name, name, [("broken", Workload(1, 4, 4))]) for name in ("one", "two")]
    run = {"hardware": "", "rows": {}}
    for row, trials, run["contenders"] in harness.measure(rows, 1):
        run["rows"][row.name] = {"label": row.label, "trials": trials}
    assert "| one | failed |\n| two | failed |" in report.summary("sizes", run)


def invented_run(suite):
    """Our contenders' median is 30, and a peer's is 10, or 20 for llama.cpp."""
    rows = SUITES[suite].rows(SUITES[suite].contenders)
    names = [name for row in rows for name, _ in row.trials]
    columns = report.PROFILE | report.SERVE | report.START
    keys = ("read_ms", "gflops", *(key for key, _ in columns.values()))

    def trial(name):
        middle = 20 if "llama.cpp" in name else 10 if contender(name).is_peer else 30
        return {"contender": name, "samples": [dict.fromkeys(keys, v) for v in (999, middle, 1)]}

    return {
        "hardware": "an abacus",
        "contenders": {name: harness.describe(contender(name), {"x": "1"}) for name in names},
        "rows": {
            r.name: {"label": r.label, "trials": [trial(n) for n, _ in r.trials]} for r in rows
        },
    }


def test_the_page_shows_medians_and_ratios_to_the_best_peer_that_ran(tmp_path):
    page = shutil.copy(report.PAGE, tmp_path / "page.md")
    for suite in SUITES:
        (tmp_path / f"{suite}.json").write_text(json.dumps(invented_run(suite)))
    report.redraw(tmp_path, page)
    text = page.read_text()
    assert text.count("an abacus") == len(SUITES)
    assert "| 1 request, 32/128 | 30 (**1.50x**) |" in text
    assert "top-p | 30 (**3.00x**) |" in text
    assert "| 1.5B: 1 request, 512/1 | 30 (**1.50x**) |" in text
    assert "| ngram, copying | 30 | 30 | 1.00 | 10 | 3.00 |" in text
    assert (tmp_path / "throughput.png").read_bytes().startswith(b"\x89PNG")


def test_the_committed_page_agrees_with_the_stored_runs(tmp_path):
    page = shutil.copy(report.PAGE, tmp_path / "page.md")
    report.redraw(page=page)
    assert page.read_text() == (ROOT / "docs/performance.md").read_text()
