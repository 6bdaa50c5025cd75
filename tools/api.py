"""The Sphinx extension that writes the API reference.

It reads the package's source and imports none of it, so the book needs neither torch nor vLLM.
"""

import ast
from collections.abc import Iterator

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

from tools.cells import ROOT, read
from tools.module import HEADER

FOLDER = ROOT / "docs" / "api"  # written by every build, and not committed
PROPERTIES = {"property", "cached_property", "functools.cached_property"}


def dotted(name: str) -> str:
    """The module in the file `name`, which is a path from the project's root."""
    return name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def entry(kind: str, signature: str, parts: list[str], fence: str = ":::") -> str:
    return "\n\n".join([f"{fence}{{py:{kind}}} {signature}", *filter(None, parts), fence])


def returns(function: ast.FunctionDef) -> str:
    """An operator is written as its contract, whose `-> None` is not what the operator returns."""
    is_contract = any(ast.unparse(d).startswith("operator(") for d in function.decorator_list)
    return f" -> {ast.unparse(function.returns)}" if function.returns and not is_contract else ""


def parameters(function: ast.FunctionDef) -> str:
    arguments = function.args
    first = arguments.posonlyargs or arguments.args
    if first and first[0].arg in ("self", "cls"):
        del first[0]
    return f"({ast.unparse(arguments)})"


def entries(scope: ast.Module | ast.ClassDef, lines: list[str]) -> Iterator[str]:
    """What a module or a class defines. A field is described by the comment at its side."""
    in_class = isinstance(scope, ast.ClassDef)
    for node in scope.body:
        match node:
            case ast.FunctionDef(name) if not name.startswith("_"):
                summary = [ast.get_docstring(node) or ""]
                if PROPERTIES & set(map(ast.unparse, node.decorator_list)):
                    yield entry("property", name, summary)
                else:
                    signature = name + parameters(node) + returns(node)
                    yield entry("method" if in_class else "function", signature, summary)
            case ast.AnnAssign(ast.Name(name), annotation) if in_class:
                comment = lines[node.lineno - 1].partition("  # ")[2]
                yield entry("attribute", f"{name}\n:type: '{quoted(annotation)}'", [comment])
            case ast.ClassDef(name, bases) if not in_class:
                functions = (f for f in node.body if isinstance(f, ast.FunctionDef))
                signature = "".join(parameters(f) for f in functions if f.name == "__init__")
                parents = ", ".join(f"`{ast.unparse(base)}`" for base in bases)
                parts = [ast.get_docstring(node) or "", parents and f"Extends {parents}."]
                yield entry("class", name + signature, [*parts, *entries(node, lines)], "::::")


def quoted(annotation: ast.expr) -> str:
    """An annotation for a YAML string, where a quote is doubled."""
    return ast.unparse(annotation).replace("'", "''")


def qualify(tree: ast.Module) -> None:
    """Give our own names in annotations their full paths, so that each finds its own entry.

    The tilde has Sphinx show only the last part, as the source does.
    """
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    ours = (node for node in imports if (node.module or "").startswith("ascend_ref"))
    paths = {a.asname or a.name: f"~{node.module}.{a.name}" for node in ours for a in node.names}
    for node in ast.walk(tree):
        if annotation := getattr(node, "annotation", None) or getattr(node, "returns", None):
            for name in (part for part in ast.walk(annotation) if isinstance(part, ast.Name)):
                name.id = paths.get(name.id, name.id)


def link_exactly(app: Sphinx, doctree: nodes.document) -> None:
    """Sphinx would link a type that it does not know to any class of the same last name."""
    for link in doctree.findall(addnodes.pending_xref):
        link.attributes.pop("refspecific", None)


def section(name: str, page: str) -> str:
    text, module = read(ROOT / name), dotted(name)
    tree, header = ast.parse(text), HEADER.search(text)
    qualify(tree)
    parts = [] if module == page else [f"## {module.removeprefix(f'{page}.')}"]
    parts += [entry("module", module, []), ast.get_docstring(tree) or ""]
    if header:
        parts += [f"Built and explained in [](/{header['notebook']})."]
    return "\n\n".join([*parts, *entries(tree, text.split("\n"))])


def write_pages(app: Sphinx) -> None:
    """One page for each subpackage, and one for the modules at the top."""
    files: dict[str, str] = {}
    for path in sorted(ROOT.glob("ascend_ref/**/*.py")):
        name = path.relative_to(ROOT)
        page = ".".join(name.parent.parts[:2])
        above = files.get(f"{page}.md", f"# {page}\n")
        files[f"{page}.md"] = f"{above}\n{section(name.as_posix(), page)}\n"
    files[".gitignore"] = "*\n"
    FOLDER.mkdir(exist_ok=True)
    for path in FOLDER.iterdir():
        if files.get(path.name) != read(path):
            path.unlink()
    for file, text in files.items():
        if not (path := FOLDER / file).exists():  # an untouched page is not built again
            path.write_text(text, encoding="utf-8")


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", write_pages)
    app.connect("doctree-read", link_exactly)
