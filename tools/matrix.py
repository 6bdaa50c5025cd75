"""The engines that tests/engine/test_matrix.py runs, and the table of the pairs that they cover.

`python -m tools.matrix` writes the tables into docs/features.md.
"""

import re
from importlib import import_module
from typing import NamedTuple

from tools.cells import ROOT

PAGE = ROOT / "docs/features.md"
METHODS = ("ngram", "suffix", "draft_model", "eagle", "eagle3")

# Each method runs with the features marked in its column, and again with all the others. No row
# equals another or its opposite, so any two features meet in all four combinations.
FEATURES = {
    "structured outputs": "xx..x",
    "LoRA": "x.x.x",
    "W8A8 at load": ".xx.x",
    "chunked prefill": "..xxx",
    "prefix caching": "x.xxx",
    "preemption": ".xxxx",
    "graphs": "x..xx",
    "async scheduling": "xxx.x",
}
EMULATED = ("ngram", "draft_model", "eagle3")  # their first runs are repeated on the emulator


class Case(NamedTuple):
    method: str | None
    features: frozenset[str]
    emulated: bool = False

    @property
    def name(self) -> str:
        words = [feature.split()[0].lower() for feature in FEATURES if feature in self.features]
        return "-".join([self.method or "plain", *words])


def cases() -> list[Case]:
    everything = frozenset(FEATURES)
    found = [Case(None, everything)]
    for column, method in enumerate(METHODS):
        marked = frozenset(name for name, marks in FEATURES.items() if marks[column] == "x")
        found += [Case(method, marked, method in EMULATED), Case(method, everything - marked)]
    return found


def pairs_table() -> str:
    def cell(*pair: str) -> str:
        both = [case for case in cases() if {case.method, *case.features}.issuperset(pair)]
        return "●" if any(case.emulated for case in both) else "○" if both else "untested"

    rows = [["", *FEATURES], ["---", *[":-:"] * len(FEATURES)]]
    rows += [[name, *("" if name == b else cell(name, b) for b in FEATURES)] for name in FEATURES]
    rows += [[f"`{name}`", *(cell(name, other) for other in FEATURES)] for name in METHODS]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def families_table() -> str:
    variants: dict[str, list[str]] = {}
    for name, (family, _) in import_module("tests.engine.test_models").FAMILIES.items():
        variants.setdefault(family, []).append(f"`{name}`")
    rows = [f"| `{family}` | {', '.join(names)} |\n" for family, names in variants.items()]
    return "".join(["| `model_type` | Variants tested |\n| --- | --- |\n", *rows])


def page() -> str:
    """The page as it should be."""
    text = PAGE.read_text(encoding="utf-8")
    for name, table in {"pairs": pairs_table(), "families": families_table()}.items():
        start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
        text = re.sub(f"(?s){start}.*{end}", f"{start}\n{table}\n{end}", text)
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
