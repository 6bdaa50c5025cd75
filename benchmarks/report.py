"""Turn a stored run into the tables and the chart of docs/performance.md."""

import json
import math
import re
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from tools.cells import ROOT, read

RESULTS = ROOT / "benchmarks/results"
PAGE = ROOT / "docs/performance.md"
Run = dict[str, Any]


def median(trial: dict[str, Any], key: str = "rate") -> float:
    """NaN, for a contender that failed."""
    return statistics.median([sample[key] for sample in trial["samples"]] or [math.nan])


def figure(value: float, style: str = ",.0f") -> str:
    return "failed" if math.isnan(value) else format(value, style)


def rates(row: dict[str, Any]) -> dict[str, float]:
    return {trial["contender"]: median(trial) for trial in row["trials"]}


def markdown(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def ours(run: Run) -> list[str]:
    return [n for n, each in run["contenders"].items() if each["label"].startswith("ascend_ref")]


def beside(rate: float, peer: float) -> str:
    return figure(rate) + ("" if math.isnan(rate / peer) else f" (**{rate / peer:.2f}x**)")


def race_table(run: Run) -> str:
    """A column for each contender, whichever model it runs."""
    known, rows = run["contenders"], []
    trials = [trial for row in run["rows"].values() for trial in row["trials"]]
    labels = list(dict.fromkeys(known[trial["contender"]]["label"] for trial in trials))
    for row in run["rows"].values():
        found, cells = rates(row), dict.fromkeys(labels, "not run")
        best = max((r for n, r in found.items() if known[n]["peer"] and r > 0), default=math.nan)
        for name, rate in found.items():
            cells[known[name]["label"]] = beside(rate, best if name in ours(run) else math.nan)
        rows.append([row["label"], *cells.values()])
    table = markdown(["Workload, tokens in/out", *labels], rows)
    limit = {"samples": [s for t in trials if t["contender"] == "limit" for s in t["samples"]]}
    if limit["samples"]:
        table += (
            f"\n\nOne read of the 135M's weights took {median(limit, 'read_ms'):.1f} ms, and the "
            f"best matrix rate was {median(limit, 'gflops'):.0f} GFLOP/s."
        )
    return table


def features_table(run: Run) -> str:
    rows = []
    for row in run["rows"].values():
        plain, featured, *peer = map(median, row["trials"])
        versus = [figure(peer[0]), figure(featured / peer[0], ".2f")] if peer else ["not run", ""]
        ratio = figure(featured / plain, ".2f")
        rows.append([row["label"], figure(plain), figure(featured), ratio, *versus])
    return markdown(["Feature", "Without", "With", "Ratio", "vLLM CPU, with", "Ours to it"], rows)


def trial_table(columns: dict[str, tuple[str, str]], run: Run) -> str:
    """A line for each trial. `columns` gives each heading's key in a sample, and its style."""
    rows = [
        [
            ": ".join(filter(None, [run["contenders"][trial["contender"]]["label"], row["label"]])),
            *(figure(median(trial, key), style) for key, style in columns.values()),
        ]
        for row in run["rows"].values()
        for trial in row["trials"]
    ]
    return markdown(["Contender", *columns], rows)


PROFILE = {
    "Products": ("products", ".0%"),
    "Attention": ("attention", ".0%"),
    "Other kernels": ("kernels", ".0%"),
    "Python and torch": ("python", ".0%"),
}
SERVE = {
    "Tokens/s": ("rate", ",.0f"),
    "First token, median ms": ("first_token_ms", ",.0f"),
    "First token, p99": ("first_token_p99_ms", ",.0f"),
    "Next token, median ms": ("next_token_ms", ".1f"),
    "Next token, p99": ("next_token_p99_ms", ".1f"),
}
START = {
    "Loaded, s": ("ready_s", ".1f"),
    "First token, s": ("token_s", ".1f"),
    "Peak memory, MB": ("peak_mb", ",.0f"),
}
TABLES = {
    "features": features_table,
    "profile": partial(trial_table, PROFILE),
    "serve": partial(trial_table, SERVE),
    "start": partial(trial_table, START),
    "memory": partial(trial_table, {"Peak memory, MB": START["Peak memory, MB"]}),
}


def summary(suite: str, run: Run) -> str:
    software = {
        f"{package} {version}": None
        for contender in run["contenders"].values()
        for package, version in contender["versions"].items()
    }
    rounds = max(len(trial["samples"]) for row in run["rows"].values() for trial in row["trials"])
    taken = f"Medians of {rounds} rounds" if rounds > 1 else "One round"
    table = TABLES.get(suite, race_table)(run)
    return f"{table}\n\n{taken} on {run['hardware']}, with {', '.join(software)}."


def draw(run: Run, path: Path) -> None:
    """One panel a workload, each on its own scale, with the limit as a line."""
    colours = {name: f"C{index}" for index, name in enumerate(ours(run))}
    heights = [len(row["trials"]) - 1 for row in run["rows"].values()]
    with matplotlib.rc_context(fname=ROOT / "tools/matplotlibrc"):
        chart = Figure(figsize=(7.5, 0.3 + 0.5 * len(heights) + 0.2 * sum(heights)))
        panels = chart.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for axes, row in zip(panels, run["rows"].values(), strict=True):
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
        chart.suptitle("Tokens a second, SmolLM2-135M on the CPU")
        chart.savefig(path, dpi=140)


def place(mark: str, section: str, page: Path = PAGE) -> None:
    """Rewrite what stands between two marks on the page."""
    before, _, after = re.split(f"<!-- /?{mark} -->", read(page))
    text = f"{before}<!-- {mark} -->\n\n{section}\n\n<!-- /{mark} -->{after}"
    page.write_text(text, encoding="utf-8")


def redraw(results: Path = RESULTS, page: Path = PAGE, only: str = "*") -> None:
    for stored in sorted(results.glob(f"{only}.json")):
        suite, run = stored.stem, json.loads(read(stored))
        section = summary(suite, run)
        if suite == "throughput":
            draw(run, page.with_name("throughput.png"))
            section = f"![Tokens a second beside the peers](throughput.png)\n\n{section}"
        place(suite, section, page)
