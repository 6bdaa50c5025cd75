"""Run ruff, with the project's settings, on code that lives in a notebook."""

import json
import subprocess
import symtable
import sys
from pathlib import Path

from tools.cells import ROOT, Cell, LiterateError, Notebook

EXECUTABLE = Path(sys.executable).with_name("ruff")


def ruff(name: str, source: str, *arguments: str) -> str:
    """What ruff prints for `source`, treated as the file `name`."""
    command = [str(EXECUTABLE), *arguments, "--quiet", "--no-cache", "--stdin-filename", name]
    done = subprocess.run(command, input=source, cwd=ROOT, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise LiterateError(f"{name}: {done.stderr.strip()}")
    return done.stdout


def tidy(name: str, source: str) -> str:
    """`source` with its imports sorted, then formatted."""
    return ruff(name, ruff(name, source, "check", "--select=I", "--fix-only"), "format")


def as_ipynb(cells: list[Cell]) -> str:
    """Given a notebook, ruff allows magics and follows names from one cell to the next."""
    blank: dict[str, object]
    blank = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    content = [{**blank, "source": cell.source} for cell in cells]
    return json.dumps({"cells": content, "metadata": {}, "nbformat": 4, "nbformat_minor": 4})


def tidy_examples(notebook: Notebook) -> dict[Cell, str]:
    examples = notebook.cells_of(None)
    tidied = json.loads(tidy(notebook.name + ".ipynb", as_ipynb(examples)))["cells"]
    return {cell: "".join(new["source"]) for cell, new in zip(examples, tidied, strict=True)}


def lint_examples(notebook: Notebook, exported: list[str]) -> list[str]:
    """ruff's findings by notebook line. Examples may use the names `exported` sources define."""
    names = [
        symbol.get_name()
        for source in exported
        for symbol in symtable.symtable(source, notebook.name, "exec").get_symbols()
        if symbol.is_local()
    ]
    examples = notebook.cells_of(None)
    options = ["--exit-zero", "--output-format=json", f"--config=builtins={json.dumps(names)}"]
    findings = json.loads(ruff(notebook.name + ".ipynb", as_ipynb(examples), "check", *options))
    return [
        f"{notebook.name}:{examples[finding['cell'] - 1].start + finding['location']['row']}: "
        f"{finding['code']} {finding['message']}"
        for finding in findings
    ]
