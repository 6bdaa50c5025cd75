"""Measure speed on this machine's CPU. A whole suite also redraws docs/performance.md."""

import argparse
import json
import signal
import subprocess
import sys
from dataclasses import replace

from benchmarks import harness, report
from benchmarks.contenders import contender
from benchmarks.suites import SUITES


def run_suite(suite: str, options: argparse.Namespace) -> bool:
    """Store each row as soon as it is measured, and say whether every trial ran."""
    every = SUITES[suite].rows(options.contenders or SUITES[suite].contenders)
    names = [row.name for row in every]
    if unknown := set(options.rows or ()) - set(names):
        raise SystemExit(f"no row {min(unknown)}; there are {', '.join(names)}")
    rows = [row for row in every if not options.rows or row.name in options.rows]
    for row in rows:
        for name, _ in row.trials:
            contender(name)  # refuse an unknown one before anything starts
    if options.tiny:
        rows = [replace(r, trials=[(name, w.shortened()) for name, w in r.trials]) for r in rows]

    publish = options.publish or not (options.rows or options.contenders or options.tiny)
    path = (report.RESULTS if publish else harness.LOGS) / f"{suite}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    run = {"hardware": harness.hardware(), "contenders": {}, "rows": {}}
    if publish and options.rows and path.exists():  # the other rows stay, if they are from here
        earlier = json.loads(path.read_text(encoding="utf-8"))
        run = earlier if earlier["hardware"] == run["hardware"] else run
    rounds = options.rounds or (1 if options.tiny else SUITES[suite].rounds)
    for row, trials, described in harness.measure(rows, rounds):
        run["contenders"] |= described
        run["rows"][row.name] = {"label": row.label, "trials": trials}
        run["rows"] = {name: run["rows"][name] for name in names if name in run["rows"]}
        path.write_text(json.dumps(run, indent=1) + "\n", encoding="utf-8")
        if publish:
            report.redraw(only=suite)
    print(f"\n{report.summary(suite, run)}\n\nStored in {path}\n", flush=True)
    return all(trial["samples"] for row in run["rows"].values() for trial in row["trials"])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", choices=[*SUITES, "all"], default="throughput")
    parser.add_argument("--rows", nargs="+", metavar="ROW", help="only these rows")
    parser.add_argument("--contenders", nargs="+", metavar="NAME", help="in place of the usual")
    parser.add_argument("--rounds", type=int, help="samples behind each median")
    parser.add_argument("--tiny", action="store_true", help="a few tokens, to try the harness")
    parser.add_argument("--publish", action="store_true", help="redraw the docs from a part run")
    parser.add_argument("--redraw", action="store_true", help="only redraw, from the stored runs")
    options = parser.parse_args()
    if options.redraw:
        return report.redraw()
    if (options.rounds is not None and options.rounds < 1) or (options.tiny and options.publish):
        parser.error("a run needs at least one round, and a tiny one cannot be published")
    if options.contenders and options.suite == "features":
        parser.error("each feature has its own contenders: choose with --rows")
    if options.suite == "all" and (options.rows or options.contenders):
        parser.error("rows and contenders are chosen within one suite")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # and end the contenders
    whole = options.suite == "all"
    passed = [run_suite(suite, options) for suite in (SUITES if whole else [options.suite])]
    if whole:
        extra = ["--rounds=1", "--steps=2"] if options.tiny else ["--publish"]
        subprocess.run([sys.executable, "-m", "benchmarks.launch_cost", *extra], check=True)
    if not all(passed):
        raise SystemExit(f"Some contenders failed. Their logs are in {harness.LOGS}")


if __name__ == "__main__":
    main()
