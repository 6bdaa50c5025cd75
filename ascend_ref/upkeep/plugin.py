# Exported from notebooks/upkeep/03_reading_a_plugin.md; last synced as 7a7778832fe6.
"""Read a plugin, and work out which of its code a given version of vLLM would never run."""

import ast
import operator
import os
import re
import tokenize
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.version import Version

from ascend_ref.upkeep.releases import UpkeepError, parse_version


@dataclass(frozen=True, eq=False)
class Module:
    name: str
    file: str  # its path from the folder that holds the package
    text: str

    @classmethod
    def read(cls, path: Path, root: Path) -> "Module":
        file = path.relative_to(root)
        name = ".".join(file.with_suffix("").parts).removeprefix("src.").removesuffix(".__init__")
        try:
            with tokenize.open(path) as stream:
                return cls(name, file.as_posix(), stream.read())
        except (SyntaxError, ValueError) as error:
            raise UpkeepError(f"cannot read {file}: {error}") from None

    @cached_property
    def tree(self) -> ast.Module:
        try:
            return ast.parse(self.text, self.file)
        except (SyntaxError, ValueError) as error:
            raise UpkeepError(f"this Python cannot parse {self.file}: {error}") from None

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.tree))

    @cached_property
    def inner_definitions(self) -> dict[str, list[ast.stmt]]:
        """Every import, function and class by name, however deep it is nested."""
        found: dict[str, list[ast.stmt]] = {}
        for node in self.nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    found.setdefault(alias.asname or alias.name.partition(".")[0], []).append(node)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                found.setdefault(node.name, []).append(node)
        return found


def read_plugin(folder: Path, root: Path) -> list[Module]:
    """The Python files under `folder`, less environments, build products and any copy of vLLM."""
    modules = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [
            name
            for name in sorted(folders)
            if not name.startswith(".")
            and not Path(parent, name, "pyvenv.cfg").exists()
            and not (Path(parent) == root and name in ("vllm", "build"))
        ]
        modules += [Module.read(Path(parent, f), root) for f in sorted(files) if f.endswith(".py")]
    return modules


def last_name(node: ast.AST) -> str:
    """`c` for `a.b.c`, and nothing for what is not a name."""
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")


VLLM_VERSION = re.compile(r"vllm\S*version|version\S*vllm", re.I)
COMPARISONS: dict[type, Any] = {
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne},
}


def compare(left: Any, how: ast.cmpop, right: Any) -> bool | None:
    """Compare vLLM's version with a literal. None if this is any other comparison."""
    if isinstance(how, ast.In | ast.NotIn) and isinstance(right, tuple):
        equal = [compare(left, ast.Eq(), item) for item in right]
        return None if None in equal or not equal else any(equal) == isinstance(how, ast.In)
    if isinstance(left, Version) == isinstance(right, Version) or type(how) not in COMPARISONS:
        return None
    if isinstance(left, tuple) or isinstance(right, tuple):
        size = len(left if isinstance(left, tuple) else right)
        left, right = (
            ".".join(map(str, getattr(side, "release", side)[:size])) if side else None
            for side in (left, right)
        )
    sides = parse_version(str(left)), parse_version(str(right))
    return None if None in sides else bool(COMPARISONS[type(how)](*sides))


class VersionTests:
    """Evaluates just enough Python to decide a plugin's tests of vLLM's version.

    A value is a Version (vLLM's), a literal, a bool (a decided test), or None (unknown).
    """

    def __init__(self, modules: list[Module], version: Version) -> None:
        self.version = version
        self.helpers: dict[str, ast.FunctionDef] = {}
        self.constants: dict[str, Any] = {}
        for module in (module for module in modules if "version" in module.text.lower()):
            names: dict[str, Any] = {}
            for node in module.tree.body:
                self.learn(node, names)
                if isinstance(node, ast.FunctionDef) and len(node.body) < 10:
                    self.helpers[node.name] = node
            self.constants |= {k: v for k, v in names.items() if v is not None and k[:2] != "__"}

    def learn(self, node: ast.AST, names: dict[str, Any]) -> None:
        match node:
            case ast.ImportFrom("vllm" | "vllm.version", aliases):
                stamps = (a.asname or a.name for a in aliases if "__version" in a.name)
                names |= dict.fromkeys(stamps, self.version)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                names[last_name(target)] = self.value(value, names)

    def value(self, node: ast.expr | None, names: dict[str, Any]) -> Any:
        match node:
            case ast.Constant(str() | int() as literal) if not isinstance(literal, bool):
                return literal
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                return tuple(self.value(item, names) for item in items)
            case ast.Attribute(whole, "minor") | ast.Subscript(whole, ast.Constant(1)):
                is_version = isinstance(self.value(whole, names), Version)
                minor = self.version.minor if self.version.major < 9999 else 9999
                return Version(str(minor)) if is_version else None
            case ast.Attribute(base, "release" | "base_version") | ast.Subscript(base, ast.Slice()):
                return self.value(base, names)
            case ast.Name() | ast.Attribute():
                name = last_name(node)
                if (known := names.get(name, self.constants.get(name))) is not None:
                    return known
                named = "version" in name.lower() and VLLM_VERSION.search(ast.unparse(node))
                return self.version if named else None
            case ast.Call(function, arguments):
                return self.call(function, [self.value(a, names) for a in arguments], names)
            case ast.UnaryOp(ast.Not(), operand):
                result = self.value(operand, names)
                return not result if isinstance(result, bool) else None
            case ast.Compare(left, hows, rights):
                sides = [self.value(side, names) for side in (left, *rights)]
                return settle(list(map(compare, sides, hows, sides[1:])), winner=False)
            case ast.BoolOp(how, parts):
                return settle([self.value(p, names) for p in parts], winner=isinstance(how, ast.Or))
        return None

    def call(self, function: ast.expr, arguments: list[Any], names: dict[str, Any]) -> Any:
        if helper := self.helpers.pop(last_name(function), None):  # popped, lest it call itself
            inner = dict(zip((a.arg for a in helper.args.args), arguments, strict=False))
            results = set()
            for node in ast.walk(helper):
                self.learn(node, inner)
                if isinstance(node, ast.Return):
                    results.add(self.value(node.value, inner))
            self.helpers[helper.name] = helper
            return results.pop() if len(results) == 1 else None
        match function, arguments:
            case ast.Attribute(whole, "startswith"), [str(prefix)]:
                found = self.value(whole, names)
                return str(found).startswith(prefix) if isinstance(found, Version) else None
            case _, ["vllm"] if last_name(function) == "version":  # importlib.metadata's
                return self.version
            case _, [only] if last_name(function) in ("Version", "parse", "parse_version"):
                return only
        return None


def settle(parts: list[Any], winner: bool) -> bool | None:
    """Three-valued `or` (True wins) and `and` (False wins)."""
    if any(part is winner for part in parts):
        return winner
    return not winner if all(isinstance(part, bool) for part in parts) else None


class Reach:
    """What one version of vLLM decides in a plugin, and the code that it therefore never runs."""

    def __init__(self, modules: list[Module], version: Version) -> None:
        self.tests = VersionTests(modules, version)
        self.decided: dict[ast.expr, bool] = {}
        self.dead: set[ast.AST] = set()
        for module in modules:
            self.visit(module.tree, {})
        while self.dead and (orphans := self.orphans(modules)):
            self.bury(*orphans)

    def bury(self, *branches: ast.AST) -> None:
        self.dead.update(node for branch in branches for node in ast.walk(branch))

    def visit(self, node: ast.AST, names: dict[str, Any]) -> None:
        self.tests.learn(node, names)
        if isinstance(node, ast.If | ast.IfExp):
            then, otherwise = (b if isinstance(b, list) else [b] for b in (node.body, node.orelse))
            if isinstance(result := self.tests.value(node.test, names), bool):
                self.decided[node.test] = result
                self.bury(*(otherwise if result else then))
            elif self.is_undecidable(node.test, names):
                self.bury(*then, *otherwise)
        elif isinstance(node, ast.BoolOp):
            for index, part in enumerate(node.values, 1):
                if self.tests.value(part, names) is isinstance(node.op, ast.Or):
                    self.bury(*node.values[index:])
        has_left = False
        for child in ast.iter_child_nodes(node):
            if has_left and child in getattr(node, "body", ()):
                self.bury(child)
            elif child not in self.dead:
                self.visit(child, names)
            if isinstance(child, ast.If) and child.test in self.decided:
                taken = child.body if self.decided[child.test] else child.orelse
                has_left |= any(isinstance(s, ast.Return | ast.Raise | ast.Continue) for s in taken)

    def is_undecidable(self, test: ast.expr, names: dict[str, Any]) -> bool:
        """Whether a test is about vLLM's version but written in a way that we cannot follow."""
        if isinstance(test, ast.BoolOp):
            return any(self.is_undecidable(part, names) for part in test.values)
        text = ast.unparse(test)
        is_version_test = VLLM_VERSION.search(text) and re.search(r"\d(\.|, )\d", text)
        return bool(is_version_test) and self.tests.value(test, names) is None

    def orphans(self, modules: list[Module]) -> list[ast.AST]:
        """The modules, functions and classes that only dead code names."""
        named: dict[bool, set[str]] = {True: set(), False: set()}
        for node in (node for module in modules for node in module.nodes):
            for key in ("id", "attr", "module", "value", "name" * isinstance(node, ast.alias)):
                if isinstance(text := getattr(node, key, None), str):
                    named[node in self.dead].update(text.replace(":", ".").split("."))
        units: list[tuple[str, ast.AST]] = [(m.name.rpartition(".")[2], m.tree) for m in modules]
        units += [(getattr(node, "name", ""), node) for m in modules for node in m.tree.body]
        unused = named[True] - named[False] - {""}
        return [node for name, node in units if name in unused and node not in self.dead]

    def text(self, module: Module) -> str:
        """The module with each decided test replaced by 1 or 0, and nothing else moved."""
        lines = [bytearray(line) for line in module.text.encode().split(b"\n")]
        for test in (node for node in module.nodes if isinstance(node, ast.expr)):
            if test in self.decided:
                first, last = test.lineno - 1, (test.end_lineno or 0) - 1
                for row in range(first, last + 1):
                    start = test.col_offset if row == first else 0
                    stop = test.end_col_offset if row == last else len(lines[row])
                    lines[row][start:stop] = b" " * len(lines[row][start:stop])
                    lines[row] += b"" if row == last else b"\\"
                lines[first][test.col_offset] = ord("1" if self.decided[test] else "0")
        return b"\n".join(lines).decode()
