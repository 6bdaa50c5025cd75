"""Keep the package and the notebooks' `%%export` cells the same, losing no edit to either.

python -m tools.literate export [NOTEBOOK...]   write the modules from their cells
python -m tools.literate absorb [NOTEBOOK...]   carry edits made in modules back to their cells
python -m tools.literate format [NOTEBOOK...]   format all cells and sort imports, then export
python -m tools.literate check  [NOTEBOOK...]   fail on anything stale, stray or unformatted
python -m tools.literate where FILE:LINE        name the notebook line behind a module's line
"""

import sys
from collections import Counter
from pathlib import Path

from tools import style
from tools.cells import ROOT, LiterateError, Notebook, notebook_names, read
from tools.module import HEADER, Module


def save(notebook: Notebook, root: Path) -> None:
    if read(root / notebook.name) != notebook.text:
        (root / notebook.name).write_text(notebook.text, encoding="utf-8")


def export(notebook: Notebook, root: Path) -> None:
    for name in notebook.modules:
        module = Module(name, notebook, root)
        module.refuse_own_edits()
        module.write()


def absorb(notebook: Notebook, root: Path) -> None:
    for name in notebook.modules:
        module = Module(name, notebook, root)
        if module.has_own_edits and module.was_synced_as(module.wanted):
            module = module.with_body(style.ruff(name, module.body, "format"))
            if len(module.notebook.cells) < len(notebook.cells):
                print(f"{notebook.name}: removed a cell of {name}; revise the prose around it")
            notebook = module.notebook
            save(notebook, root)
            module.write()
        module.refuse_own_edits()


def formatted(notebook: Notebook, root: Path) -> Notebook:
    for name in notebook.modules:
        module = Module(name, notebook, root)
        notebook = module.with_body(style.tidy(name, module.wanted)).notebook
    return notebook.replace(style.tidy_examples(notebook))


def format_cells(notebook: Notebook, root: Path) -> None:
    export(notebook, root)
    notebook = formatted(notebook, root)
    save(notebook, root)
    export(notebook, root)


def check(notebook: Notebook, root: Path) -> None:
    modules = [Module(name, notebook, root) for name in notebook.modules]
    for module in modules:
        module.refuse_own_edits()
    problems = [f"{m.name} is stale: run `export`" for m in modules if m.on_disk != m.text]
    problems += style.lint_examples(notebook, [module.wanted for module in modules])
    if not problems and formatted(notebook, root).text != notebook.text:
        problems.append(f"{notebook.name} has unformatted cells: run `format`")
    if problems:
        raise LiterateError("\n".join(problems))


def exported_module(name: str, root: Path = ROOT) -> Module | None:
    """The module at `name`, found through its header; None if no notebook exports it."""
    header = HEADER.search(read(root / name)) if (root / name).is_file() else None
    if header is None or not (root / header["notebook"]).is_file():
        return None
    notebook = Notebook.load(header["notebook"], root)
    return Module(name, notebook, root) if name in notebook.modules else None


def where(location: str, root: Path = ROOT) -> str:
    """The notebook line behind FILE:LINE."""
    path, _, line = location.rpartition(":")
    name = (root / path).resolve().as_posix().removeprefix(f"{root.resolve().as_posix()}/")
    if not line.isdigit() or (module := exported_module(name, root)) is None:
        raise LiterateError(f"{location} is not a line of an exported module")
    return f"{module.notebook.name}:{module.notebook_line(int(line))}"


VERBS = {"export": export, "absorb": absorb, "format": format_cells, "check": check}


def run(verb: str, only: list[str], root: Path = ROOT) -> list[str]:
    """Apply a verb to the named notebooks, or to all, and return the problems met."""
    notebooks = {name: Notebook.load(name, root) for name in notebook_names(root)}
    owners = Counter(name for notebook in notebooks.values() for name in notebook.modules)
    problems = [f"{name} is exported by {n} notebooks" for name, n in owners.items() if n > 1]
    problems += [f"{name} is not a notebook" for name in only if name not in notebooks]
    if problems:
        return problems
    for name in only or notebooks:
        try:
            VERBS[verb](notebooks[name], root)
        except LiterateError as error:
            problems.append(str(error))
    if verb == "check" and not only:
        present = {path.relative_to(root).as_posix() for path in root.glob("ascend_ref/**/*.py")}
        problems += [f"{name} is exported by no notebook" for name in sorted(present - set(owners))]
    return problems


def main(arguments: list[str]) -> str | None:
    try:
        match arguments:
            case ["where", location]:
                print(where(location))
                return None
            case [verb, *only] if verb in VERBS:
                return "\n".join(run(verb, [Path(name).as_posix() for name in only])) or None
            case _:
                return __doc__
    except LiterateError as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
