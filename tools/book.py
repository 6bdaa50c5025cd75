"""The Sphinx extension that turns the notebooks and their recorded outputs into the book."""

import os
import re
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util import logging

from tools import records
from tools.api import dotted

VARIABLE = re.compile(r"\{\{ *([a-z_]{2,}) *\}\}")
logger = logging.getLogger(__name__)
running: list[Sphinx] = []  # myst-nb tells a reader neither the page's name nor the settings


def is_chapter(page: str) -> bool:
    return page.startswith("notebooks/")


def substitute(text: str, values: dict[str, str], page: str, lines_above: int) -> str:
    """MyST substitutes in prose alone, and passes over URLs and code without a warning."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in values:
            line = lines_above + text.count("\n", 0, match.start()) + 1
            logger.warning(f"unknown substitution {match[1]}", location=(page, line))
        return values.get(match[1], match[1])

    return VARIABLE.sub(value, text)


def read_page(text: str) -> Any:
    """myst-nb's reader for every page."""
    env = running[-1].env
    page = env.docname
    notebook = records.load(f"{page}.md", text) if is_chapter(page) else records.parse(text)
    missing = {cell.id for cell in records.unrecorded(notebook)}
    for cell, line in zip(notebook.cells, notebook.metadata.source_map, strict=True):
        if cell.cell_type == "markdown":
            above = text.count("\n", 0, text.find(cell.source))
            cell.source = substitute(cell.source, env.config.myst_substitutions, page, above)
        elif cell.id in missing:
            logger.warning("no recorded output: run `make record`", location=(page, line))
    if is_chapter(page):
        notebook.metadata.language_info = {"name": "python", "pygments_lexer": "ipython3"}
        for recorded in records.folder(f"{page}.md").glob("*"):
            env.note_dependency(recorded)
    return notebook


def label_exports(app: Sphinx, doctree: nodes.document) -> None:
    """Show an export cell as the Python it is, under a link to its module's reference."""
    for block in list(doctree.findall(nodes.literal_block)):
        magic, _, code = block.astext().partition("\n")
        if magic.startswith("%%export ") and "cell_input" in block.parent["classes"]:
            name = magic.split()[1]
            target = {"refdomain": "py", "reftype": "mod", "reftarget": dotted(name)}
            link = addnodes.pending_xref("", nodes.inline(text=name), **target)
            label = nodes.paragraph("", "", link, classes=["exported-to"])
            block.replace_self([label, nodes.literal_block(code, code, language="python")])


def offer_download(app: Sphinx, doctree: nodes.document) -> None:
    """Link, under a chapter's title, the .ipynb that myst-nb wrote while reading it."""
    title = doctree.next_node(nodes.title)
    if is_chapter(app.env.docname) and title is not None:
        written = Path(app.env.mystnb_config.output_folder, f"{app.env.docname}.ipynb")  # type: ignore[attr-defined]
        target = "/" + os.path.relpath(written, app.srcdir)
        text = nodes.Text("Download this chapter as a notebook")
        link = addnodes.download_reference("", "", text, reftarget=target)
        title.parent.insert(1, nodes.paragraph("", "", link, classes=["chapter-download"]))


def setup(app: Sphinx) -> None:
    running.append(app)
    app.connect("doctree-read", label_exports)
    app.connect("doctree-read", offer_download, priority=400)  # before downloads are collected
