"""Measure speed on this machine's CPU. A whole run also redraws docs/performance.md."""

import argparse
import json
import platform
import re
import signal
import sys
from dataclasses import replace

from benchmarks import harness, report
from benchmarks.contenders import CONTENDERS, CORES, CPU_INFO, HAS_BF16
from benchmarks.suites import DEFAULT_CONTENDERS, SUITES


def hardware() -> str:
    name = re.search(r"model name\s*: (.*)", CPU_INFO)
    features = [label for label in ("avx2", "avx512f", "sve") if label in CPU_INFO.split()]
    features.append("bf16 instructions" if HAS_BF16 else "no bf16 instructions")
    return (
        f"{len(CORES)} cores of {name[1] if name else platform.machine()} ({', '.join(features)})"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="throughput")
    parser.add_argument("--rows", nargs="+", metavar="ROW", help="only these rows")
    parser.add_argument("--contenders", nargs="+", metavar="NAME", help="in place of the usual")
    parser.add_argument("--rounds", type=int, default=3, help="samples behind each median")
    parser.add_argument("--tiny", action="store_true", help="a few tokens, to try the harness")
    parser.add_argument("--publish", action="store_true", help="redraw the docs from a part run")
    parser.add_argument("--redraw", action="store_true", help="only redraw, from the stored runs")
    options = parser.parse_args()
    if options.redraw:
        return report.redraw()
    if options.rounds < 1 or (options.tiny and options.publish):
        parser.error("a run needs at least one round, and a tiny one cannot be published")
    if options.contenders and options.suite == "features":
        parser.error("each feature has its own contenders: choose with --rows")

    rows = SUITES[options.suite](options.contenders or DEFAULT_CONTENDERS[options.suite])
    if unknown := set(options.rows or ()) - {row.name for row in rows}:
        parser.error(f"no row {min(unknown)}; there are {', '.join(row.name for row in rows)}")
    if unknown := {name for row in rows for name, _ in row.trials} - set(CONTENDERS):
        parser.error(f"no contender {min(unknown)}; there are {', '.join(CONTENDERS)}")
    rows = [row for row in rows if not options.rows or row.name in options.rows]
    if options.tiny:
        rows = [replace(r, trials=[(name, w.shortened()) for name, w in r.trials]) for r in rows]

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # and end the contenders
    run = {"hardware": hardware(), **harness.measure(rows, options.rounds)}
    publish = options.publish or not (options.rows or options.contenders or options.tiny)
    path = (report.RESULTS if publish else harness.LOGS) / f"{options.suite}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(run, indent=1) + "\n", encoding="utf-8")
    print(f"\n{report.summary(options.suite, run)}\n\nStored in {path}")
    if publish:
        report.redraw()


if __name__ == "__main__":
    main()
