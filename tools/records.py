"""The outputs that `pytest --nbval --record` saved, which nbval compares and the book shows.

Each notebook has a folder of its own under docs/outputs, with one JSON file and its figures.
An example is known by its own code, so editing prose or exported code keeps every record.
"""

import base64
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat
from myst_nb.core.read import read_myst_markdown_notebook

from tools.cells import ROOT, notebook_names, read
from tools.module import digest

STORE = ROOT / "docs" / "outputs"
INDEX = "outputs.json"
Outputs = list[dict[str, Any]]


def folder(name: str) -> Path:
    return STORE / Path(name).relative_to("notebooks").with_suffix("")


def examples(notebook: Any) -> Iterator[tuple[str, Any]]:
    """The cells that run, each with the key of its record."""
    seen: Counter[str] = Counter()
    for cell in notebook.cells:
        skipped = "nbval-skip" in cell.metadata.get("tags", ())
        if cell.cell_type == "code" and not skipped and not cell.source.startswith("%%export"):
            code = "\n".join(line.rstrip() for line in cell.source.split("\n"))
            seen[code] += 1
            yield digest(f"{seen[code]} {code}"), cell


def unrecorded(notebook: Any) -> list[Any]:
    return [cell for _, cell in examples(notebook) if cell.execution_count is None]


def pack(output: dict[str, Any], figure: Path) -> dict[str, Any]:
    """An output without what changes from run to run, and with text in lines that diff well."""
    if output["output_type"] == "stream":
        return {"stdout": output["text"].split("\n")}
    if output["output_type"] == "error":
        return {"ename": output["ename"], "evalue": output["evalue"]}
    data = dict(output["data"])
    if "image/png" in data:
        figure.write_bytes(base64.b64decode(data["image/png"]))
        data["image/png"] = figure.name
    return {kind: value.split("\n") if "text/" in kind else value for kind, value in data.items()}


def unpack(record: dict[str, Any], figures: Path) -> Any:
    if "stdout" in record:
        return nbformat.v4.new_output("stream", name="stdout", text="\n".join(record["stdout"]))
    if "ename" in record:
        summary = f"{record['ename']}: {record['evalue']}"
        return nbformat.v4.new_output("error", traceback=[summary], **record)
    data = {kind: "\n".join(value) if "text/" in kind else value for kind, value in record.items()}
    if "image/png" in data:
        data["image/png"] = base64.b64encode((figures / data["image/png"]).read_bytes()).decode()
    return nbformat.v4.new_output("display_data", data)


def parse(text: str) -> Any:
    return read_myst_markdown_notebook(text, add_source_map=True)


def load(name: str, text: str) -> Any:
    """The notebook in `text`, with the outputs recorded for `name`."""
    notebook, index = parse(text), folder(name) / INDEX
    stored = json.loads(read(index)) if index.exists() else {}
    for count, (key, cell) in enumerate(examples(notebook), 1):
        if key in stored:  # nbval compares only cells that have an execution count
            cell.execution_count = count
            cell.outputs = [unpack(record, index.parent) for record in stored[key]]
    return notebook


def save(name: str, notebook: Any) -> None:
    """Replace the record of `name`. Warnings go to stderr and name paths, so that is left out."""
    home = folder(name)
    home.mkdir(parents=True, exist_ok=True)
    for old in home.glob("*.png"):
        old.unlink()
    stored: dict[str, Outputs] = {}
    for key, cell in examples(notebook):
        if cell.execution_count is not None:
            stored[key] = []
            for output in (each for each in cell.outputs if each.get("name") != "stderr"):
                figure = home / f"figure-{len(list(home.glob('*.png'))) + 1}.png"
                stored[key].append(pack(output, figure))
    text = json.dumps(stored, indent=1, ensure_ascii=False)
    (home / INDEX).write_text(text + "\n", encoding="utf-8")


def strays() -> list[Path]:
    """Records that a renamed or deleted notebook left behind."""
    wanted = {folder(name) for name in notebook_names()}
    return [index.parent for index in STORE.glob(f"**/{INDEX}") if index.parent not in wanted]
