"""Turn a stored run into the tables and the chart of docs/performance.md."""

import json
import re
import statistics
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from tools.cells import ROOT, read

RESULTS = ROOT / "benchmarks/results"
PAGE = ROOT / "docs/performance.md"
Run = dict[str, Any]


def median(trial: dict[str, Any], key: str = "rate") -> float:
    return statistics.median(sample[key] for sample in trial["samples"])


def rates(row: dict[str, Any]) -> dict[str, float]:
    return {trial["contender"]: median(trial) for trial in row["trials"]}


def markdown(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def ours(run: Run) -> list[str]:
    return [
        name for name, each in run["contenders"].items() if not each["peer"] and name != "limit"
    ]


def best_peer(run: Run, row: dict[str, Any]) -> float | None:
    found = (rate for name, rate in rates(row).items() if run["contenders"][name]["peer"])
    return max(found, default=None)


def throughput_table(run: Run) -> str:
    def cell(row: dict[str, Any], name: str) -> str:
        rate, peer = rates(row).get(name), best_peer(run, row)
        if rate is None:
            return "not run"
        return f"{rate:,.0f}" + (f" (**{rate / peer:.2f}x**)" if peer and name in ours(run) else "")

    labels = [contender["label"] for contender in run["contenders"].values()]
    rows = [[row["label"], *(cell(row, name) for name in run["contenders"])] for row in run["rows"]]
    trials = [trial for row in run["rows"] for trial in row["trials"]]
    limit = {"samples": [s for t in trials if t["contender"] == "limit" for s in t["samples"]]}
    return (
        f"{markdown(['Workload, tokens in/out', *labels], rows)}\n\n"
        f"One read of the weights took {median(limit, 'read_ms'):.1f} ms, and the best matrix rate "
        f"was {median(limit, 'gflops'):.0f} GFLOP/s."
    )


def features_table(run: Run) -> str:
    rows = []
    for row in run["rows"]:
        plain, featured = map(median, row["trials"])
        rows.append([row["label"], f"{plain:,.0f}", f"{featured:,.0f}", f"{featured / plain:.2f}x"])
    return markdown(["Feature", "Tokens/s without", "Tokens/s with", "Ratio"], rows)


def serve_table(run: Run) -> str:
    rows = [
        [
            f"{run['contenders'][trial['contender']]['label']}: {row['label']}",
            *(f"{median(trial, key):,.0f}" for key in ("rate", "first_token_ms", "next_token_ms")),
        ]
        for row in run["rows"]
        for trial in row["trials"]
    ]
    return markdown(["Server", "Tokens/s", "First token, ms", "Each later token, ms"], rows)


TABLES = {"throughput": throughput_table, "features": features_table, "serve": serve_table}


def summary(suite: str, run: Run) -> str:
    software = {
        f"{package} {version}": None
        for contender in run["contenders"].values()
        for package, version in contender["versions"].items()
    }
    return (
        f"{TABLES[suite](run)}\n\nMedians of {run['rounds']} rounds on {run['hardware']}, "
        f"with {', '.join(software)}."
    )


def draw(run: Run, path: Path) -> None:
    """One panel a workload, each on its own scale, with the limit as a line."""
    colours = {name: f"C{index}" for index, name in enumerate(ours(run))}
    heights = [len(row["trials"]) - 1 for row in run["rows"]]
    with matplotlib.rc_context(fname=ROOT / "tools/matplotlibrc"):
        figure = Figure(figsize=(7.5, 0.3 + 0.5 * len(heights) + 0.2 * sum(heights)))
        panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for axes, row in zip(panels, run["rows"], strict=True):
            found = rates(row)
            names = [name for name in found if name != "limit"]
            bars = axes.barh(
                [run["contenders"][name]["label"] for name in names],
                [found[name] for name in names],
                color=[colours.get(name, "#999999") for name in names],
            )
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 0}
            axes.bar_label(bars, fmt="{:,.0f}", padding=3, bbox=backing)
            axes.axvline(found["limit"], color="black", linestyle=":", linewidth=1)
            axes.set(title=row["label"], xlim=(0, 1.12 * max(found.values())))
            axes.set_xticks([found["limit"]], [f"bf16 limit {found['limit']:,.0f}"])
            axes.spines["bottom"].set_visible(False)
            axes.invert_yaxis()
        figure.suptitle("Tokens a second, SmolLM2-135M on the CPU")
        figure.savefig(path, dpi=140)


def redraw(results: Path = RESULTS, page: Path = PAGE) -> None:
    """Rewrite what stands between each stored suite's two marks on the page."""
    text = read(page)
    for stored in sorted(results.glob("*.json")):
        suite, run = stored.stem, json.loads(read(stored))
        section = summary(suite, run)
        if suite == "throughput":
            draw(run, page.with_name("throughput.png"))
            section = f"![Tokens a second beside the peers](throughput.png)\n\n{section}"
        before, _, after = re.split(f"<!-- /?{suite} -->", text)
        text = f"{before}<!-- {suite} -->\n\n{section}\n\n<!-- /{suite} -->{after}"
    page.write_text(text, encoding="utf-8")
