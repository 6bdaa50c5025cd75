"""One exported module and the cells it comes from.

The module's header holds a digest of its body as it was when the two last agreed. A side that no
longer has that digest has been edited, and is never overwritten. The digest travels with the
file, so this holds across commits, rebases and clones.
"""

import ast
import difflib
import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tools import style
from tools.cells import ROOT, LiterateError, Notebook, read

HEADER = re.compile(r"^# Exported from (?P<notebook>.+); last synced as (?P<digest>\w+)\.\n", re.M)


def digest(body: str) -> str:
    return hashlib.sha256(body.encode()).hexdigest()[:12]


def meaning(source: str) -> tuple[str, list[str]]:
    """All that a formatted source says, comments included, apart from its blank lines."""
    return ast.dump(ast.parse(source)), [line for line in source.split("\n") if line]


@dataclass(frozen=True)
class Module:
    name: str
    notebook: Notebook
    root: Path = ROOT

    @cached_property
    def rows(self) -> list[tuple[str, int, int]]:
        """The cells end to end, a blank line between, as (text, cell index, notebook line)."""
        return [
            (text, index, number)
            for index, cell in enumerate(self.notebook.cells_of(self.name))
            for number, text in enumerate((*cell.lines, ""), cell.start + 1)
        ]

    @cached_property
    def wanted(self) -> str:
        """The body that the cells give. ruff settles the spacing where they meet."""
        joined = "\n".join(text for text, _, _ in self.rows)
        try:
            ast.parse(joined)
        except SyntaxError as error:
            line = self.rows[min(error.lineno or 1, len(self.rows)) - 1][2]
            raise LiterateError(f"{self.notebook.name}:{line}: {error.msg}") from None
        return style.ruff(self.name, joined, "format")

    @property
    def text(self) -> str:
        header = f"# Exported from {self.notebook.name}; last synced as {digest(self.wanted)}.\n"
        return header + self.wanted

    @property
    def on_disk(self) -> str:
        path = self.root / self.name
        return read(path) if path.exists() else ""

    @property
    def body(self) -> str:
        return HEADER.sub("", self.on_disk, count=1)

    def was_synced_as(self, body: str) -> bool:
        header = HEADER.search(self.on_disk)
        return header is not None and header["digest"] == digest(body)

    @property
    def has_own_edits(self) -> bool:
        """Whether the file holds anything that writing it afresh would lose."""
        unedited = self.body == self.wanted or self.was_synced_as(self.body)
        return bool(self.on_disk) and not unedited

    def refuse_own_edits(self) -> None:
        if not self.has_own_edits:
            return
        if self.was_synced_as(self.wanted):
            raise LiterateError(f"{self.name} has edits of its own: run `absorb` to keep them")
        lines = self.wanted.splitlines(keepends=True), self.body.splitlines(keepends=True)
        raise LiterateError(
            f"{self.name} and {self.notebook.name} were both edited. Put what you want to keep "
            "in the notebook, delete the module, and run `export`.\n"
            + "".join(difflib.unified_diff(*lines, self.notebook.name, self.name, n=1))
        )

    def write(self) -> None:
        if self.on_disk != self.text:
            (self.root / self.name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / self.name).write_text(self.text, encoding="utf-8")

    def align(self, source: str) -> list[int]:
        """For each line of `source`, the index of the row that it repeats or replaces."""
        lines = source.split("\n")
        old = [index for index, row in enumerate(self.rows) if row[0].strip()] or [0]
        new = [index for index, line in enumerate(lines) if line.strip()]
        matcher = difflib.SequenceMatcher(
            None, [self.rows[i][0] for i in old], [lines[j] for j in new], autojunk=False
        )
        found: dict[int, int] = {}
        for tag, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
            if tag == "equal":
                found.update(zip(new[new_start:new_stop], old[old_start:old_stop], strict=True))
                continue
            # Changed lines are matched a paragraph at a time, since cells meet at blank lines.
            at = max(min(old_start, old_stop - 1), 0)
            for position in range(new_start, new_stop):
                if position > new_start and at + 1 < old_stop:
                    crosses = self.rows[old[at]][1] != self.rows[old[at + 1]][1]
                    if new[position] - new[position - 1] > 1 or not crosses:
                        at += 1
                found[new[position]] = old[at]
            # Lines flush against the next unchanged one, a decorator say, belong with it.
            position = new_stop
            while new_start < position < len(new) and new[position] - new[position - 1] == 1:
                position -= 1
                if self.rows[found[new[position]]][1] != self.rows[old[old_stop]][1]:
                    found[new[position]] = old[old_stop]
        aligned = [0]
        for index in range(len(lines)):
            aligned.append(found.get(index, aligned[-1]))
        return aligned[1:]

    def with_body(self, body: str) -> "Module":
        """This module after `body`, which is formatted, has been dealt out to its cells."""
        cells = self.notebook.cells_of(self.name)
        dealt: list[list[str]] = [[] for _ in cells]
        for line, row in zip(body.split("\n"), self.align(body), strict=True):
            dealt[self.rows[row][1]].append(line)
        sources = ("\n".join(lines).strip("\n") for lines in dealt)
        notebook = self.notebook.replace(dict(zip(cells, sources, strict=True)))
        module = Module(self.name, notebook, self.root)
        if not module.rows or meaning(module.wanted) != meaning(body):
            raise LiterateError(f"{self.name}: this edit must be made in {notebook.name} by hand")
        return module

    def notebook_line(self, line: int) -> int:
        """The notebook's line for a line of the file. Both count from one."""
        aligned = self.align(self.body)
        return self.rows[aligned[min(max(line - 2, 0), len(aligned) - 1)]][2]
