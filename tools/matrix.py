"""The engines that tests/engine/test_matrix.py runs, and the table of the pairs that they cover.

`python -m tools.matrix` writes that table into docs/features.md, and the table of the model
families that the tests run into docs/models.md.
"""

import re
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from tools.cells import ROOT

KINDS = {  # each module lists what it runs in FAMILIES
    "models": "Dense text",
    "experts": "Mixture of experts",
    "latent": "Latent attention",
    "pooling": "Pooling",
    "images": "Images",
}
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
    rows = ["| Kind | `model_type` | Case | Weights |\n| --- | --- | --- | --- |\n"]
    for module, kind in KINDS.items():
        for name, (family, source) in import_module(f"tests.engine.test_{module}").FAMILIES.items():
            weights = source if isinstance(source, str) else "Tiny, random"
            rows.append(f"| {kind} | `{family}` | `{name}` | {weights} |\n")
    return "".join(rows)


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    found = {}
    for name, table in {"features": pairs_table(), "models": families_table()}.items():
        path, start, end = ROOT / f"docs/{name}.md", "<!-- table -->\n", "<!-- /table -->"
        text = path.read_text(encoding="utf-8")
        found[path] = re.sub(f"(?s){start}.*{end}", f"{start}\n{table}\n{end}", text)
    return found


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
