"""Find a MyST notebook's code cells by line, so that they can be rewritten and the prose kept."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parent.parent
OPTIONS = re.compile(r"(?:---\n(?:.*\n)*?---\n|(?::.*\n)*)\n*")
EXPORT = re.compile(r"%%export +(ascend_ref(?:/\w+)+\.py) *")


class LiterateError(Exception):
    """A notebook or module needs a person's attention; the message says where and why."""


@dataclass(frozen=True)
class Cell:
    """A code cell. Line indices count from zero."""

    fence: range  # the notebook's lines from the opening fence to the closing one
    start: int  # where `lines` begins: after the options and any %%export line
    lines: tuple[str, ...]
    module: str | None  # None for an example

    @property
    def source(self) -> str:
        return "\n".join(self.lines)


@dataclass(frozen=True)
class Notebook:
    name: str  # its path from the project's root
    text: str
    cells: tuple[Cell, ...]

    @classmethod
    def parse(cls, name: str, text: str) -> "Notebook":
        cells = []
        for token in MarkdownIt().disable("inline").parse(text):
            if token.type != "fence" or not token.info.startswith("{code-cell}") or not token.map:
                continue
            fence = range(*token.map)
            if token.level:
                raise LiterateError(f"{name}:{fence.start + 1}: a code cell cannot be nested")
            lines = OPTIONS.sub("", token.content, count=1).split("\n")[:-1]
            export = EXPORT.fullmatch(lines[0]) if lines else None
            lines = lines[1:] if export else lines
            if any(line.startswith("%%export") for line in lines):
                raise LiterateError(
                    f"{name}:{fence.start + 1}: write `%%export ascend_ref/NAME.py` "
                    "as the cell's first line"
                )
            start = fence.stop - 1 - len(lines)
            cells.append(Cell(fence, start, tuple(lines), export[1] if export else None))
        return cls(name, text, tuple(cells))

    @classmethod
    def load(cls, name: str, root: Path = ROOT) -> "Notebook":
        return cls.parse(name, read(root / name))

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(cell.module for cell in self.cells if cell.module))

    def cells_of(self, module: str | None) -> list[Cell]:
        """The cells that export to `module`, or the examples for None."""
        return [cell for cell in self.cells if cell.module == module]

    def replace(self, sources: dict[Cell, str]) -> "Notebook":
        """This notebook with new code in some cells. A cell that loses all its code is removed."""
        lines = self.text.split("\n")
        for cell in sorted(sources, key=lambda cell: -cell.start):
            if sources[cell]:
                lines[cell.start : cell.fence.stop - 1] = [sources[cell]]
            elif cell.source:
                del lines[cell.fence.start : cell.fence.stop]
        return self.parse(self.name, "\n".join(lines))


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def notebook_names(root: Path = ROOT) -> list[str]:
    """Every chapter, leaving out JupyterLab's hidden checkpoints."""
    paths = (path.relative_to(root).as_posix() for path in root.glob("notebooks/**/*.md"))
    return sorted(path for path in paths if "/." not in path)
