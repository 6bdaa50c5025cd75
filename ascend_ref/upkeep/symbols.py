# Exported from notebooks/upkeep/04_names.md; last synced as 7d2a504208ea.
"""Look up names and class hierarchies in a plugin and one version of vLLM, from source alone."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from importlib.util import resolve_name
from pathlib import Path

from ascend_ref.upkeep.plugin import Module, last_name

Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Symbol:
    name: str  # dotted, from the top of its package
    module: Module
    node: ast.AST

    @property
    def is_vllm(self) -> bool:
        return self.name.partition(".")[0] == "vllm"

    @property
    def short(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def owner(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def is_property(self) -> bool:
        return self.is_marked("property", "cached_property")

    def child(self, name: str, node: ast.AST) -> "Symbol":
        return Symbol(f"{self.name}.{name}", self.module, node)

    def is_marked(self, *decorators: str) -> bool:
        return any(last_name(d) in decorators for d in getattr(self.node, "decorator_list", ()))


def bindings(scope: ast.AST, type_checking: bool = False) -> Iterator[tuple[str, ast.stmt]]:
    """The names that a scope binds. For a class, that includes each `self.name = ...`."""
    in_class = isinstance(scope, ast.ClassDef)
    pending = [(node, False) for node in ast.iter_child_nodes(scope)]
    for node, in_method in pending:
        if isinstance(node, Function | ast.ClassDef) and not in_method:
            yield node.name, node
        elif isinstance(node, ast.Import | ast.ImportFrom) and not in_method:
            yield from ((a.asname or a.name.partition(".")[0], node) for a in node.names)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for part in getattr(target, "elts", [target]):
                    match part:
                        case ast.Name(name) if not in_method:
                            yield name, node
                        case ast.Attribute(ast.Name("self"), name) if in_method:
                            yield name, node
        is_method = in_class and isinstance(node, Function)
        if isinstance(node, ast.If) and last_name(node.test) == "TYPE_CHECKING":
            pending += [(child, in_method) for child in node.orelse + node.body * type_checking]
        elif is_method or not isinstance(node, Function | ast.ClassDef | ast.expr):
            pending += [(child, in_method or is_method) for child in ast.iter_child_nodes(node)]


class Symbols:
    """The names that exist when a plugin runs on one vLLM. Files are parsed when first needed."""

    def __init__(self, package: Path, plugin: list[Module], dead: set[ast.AST]) -> None:
        self.vllm = [Module.read(path, package.parent) for path in sorted(package.rglob("*.py"))]
        self.modules = {module.name: module for module in (*plugin, *self.vllm)}
        for name in list(self.modules):  # a folder without __init__.py is a package too
            while (name := name.rpartition(".")[0]) and name not in self.modules:
                self.modules[name] = Module(name, "", "")
        self.dead = dead
        self.scopes: dict[ast.AST, dict[str, list[ast.stmt]]] = {}
        self.members: dict[tuple[ast.AST, str], Symbol | None] = {}

    def scope(self, owner: Symbol) -> dict[str, list[ast.stmt]]:
        if owner.node not in self.scopes:
            names = self.scopes[owner.node] = {}
            # Only a module with __getattr__ really offers what it shows to type checkers alone.
            is_lazy = "__getattr__" in dict(bindings(owner.node))
            for name, node in bindings(owner.node, is_lazy):
                if node not in self.dead:
                    names.setdefault(name, []).append(node)
            for nodes in names.values():
                if all(last_name(getattr(node, "value", node)) for node in nodes):
                    nodes.reverse()  # among aliases chosen by platform, ours is the final `else`
        return self.scopes[owner.node]

    def module(self, name: str) -> Symbol | None:
        module = self.modules.get(name)
        return Symbol(name, module, module.tree) if module else None

    def resolve(self, dotted: str) -> Symbol | None:
        parts = dotted.split(".")
        sizes = (n for n in range(len(parts), 0, -1) if ".".join(parts[:n]) in self.modules)
        size = next(sizes, 0)
        symbol = self.module(".".join(parts[:size]))
        for name in parts[size:]:
            symbol = symbol and self.member(symbol, name)
        return symbol

    def member(self, owner: Symbol, name: str) -> Symbol | None:
        """What `owner.name` is, after inheritance, imports and aliases."""
        if (owner.node, name) not in self.members:
            self.members[owner.node, name] = None  # the answer, should the search come back here
            found = (
                self.follow(parent, name, node)
                for parent in self.ancestry(owner)
                for node in (*self.scope(parent).get(name, ()), *self.scope(parent).get("*", ()))
            )
            submodule = self.module(f"{owner.name}.{name}")
            lazy = f'"{name}"' in owner.module.text and self.scope(owner).get("__getattr__")
            served = owner.child(name, lazy[0]) if lazy else None
            self.members[owner.node, name] = next(filter(None, found), submodule or served)
        return self.members[owner.node, name]

    def follow(self, owner: Symbol, name: str, node: ast.stmt) -> Symbol | None:
        match node:
            case ast.Import(aliases):
                if module := self.module(next((a.name for a in aliases if a.asname == name), name)):
                    return module
            case ast.ImportFrom(source, aliases, level):
                is_package = owner.module.file.endswith("__init__.py")
                package = owner.module.name if is_package else owner.module.name.rpartition(".")[0]
                if level > package.count(".") + bool(package):
                    return None
                source = resolve_name("." * level + (source or ""), package)
                original = next((a.name for a in aliases if a.asname == name), name)
                is_starred = all(a.name != original for a in aliases)
                if source.partition(".")[0] in self.modules or is_starred:
                    return self.resolve(f"{source}.{original}")
            case ast.Assign([ast.Name()], ast.Name() | ast.Attribute() as alias):
                sibling = self.member(owner, last_name(alias))
                if target := sibling or self.evaluate(owner.module, alias):
                    return target
            case ast.FunctionDef() if any(last_name(d) == "overload" for d in node.decorator_list):
                return None
        return owner.child(name, node)

    def evaluate(self, module: Module, node: ast.AST) -> Symbol | None:
        """What a dotted name means in a module, counting the imports inside its functions."""
        match node:
            case ast.Subscript(generic):
                return self.evaluate(module, generic)
            case ast.Attribute(whole, name):
                owner = self.evaluate(module, whole)
                return owner and self.member(owner, name)
            case ast.Name(name):
                top = Symbol(module.name, module, module.tree)
                if name in self.scope(top) or "*" in self.scope(top) or top.is_vllm:
                    return self.member(top, name)
                for inner in module.inner_definitions.get(name, ()):
                    if inner not in self.dead:
                        return self.follow(top, name, inner)
        return None

    def ancestry(self, symbol: Symbol, seen: tuple[Symbol, ...] = ()) -> list[Symbol]:
        """A class and those of its bases that we can see, nearest first."""
        order = [symbol]
        for expression in getattr(symbol.node, "bases", ()):
            base = self.evaluate(symbol.module, expression)
            if base and isinstance(base.node, ast.ClassDef) and base not in (*seen, symbol):
                order += self.ancestry(base, (*seen, symbol))
        return list(reversed(dict.fromkeys(reversed(order))))  # a shared base comes after its heirs

    def names(self, owner: Symbol | None) -> list[str]:
        """Everything that a module or class has, its own or inherited."""
        parents = self.ancestry(owner) if owner else []
        return list(dict.fromkeys(name for parent in parents for name in self.scope(parent)))

    def defined_at(self, file: str, line: int, name: str) -> Symbol | None:
        """The symbol whose definition is on a line of one of vLLM's files."""
        owner = next((self.module(m.name) for m in self.vllm if m.file == file), None)
        while owner and name:
            for inner, nodes in self.scope(owner).items():
                node = next((n for n in nodes if n.lineno <= line <= (n.end_lineno or 0)), None)
                if node and inner == name:
                    return self.member(owner, name) or owner.child(name, node)
                if isinstance(node, ast.ClassDef):
                    owner = owner.child(inner, node)
                    break
            else:
                return None
        return owner

    @cached_property
    def users(self) -> dict[str, list[Module]]:
        """For each attribute name, the modules of vLLM that use it."""
        users: dict[str, list[Module]] = {}
        for module in self.vllm:
            for name in set(re.findall(r"\.([A-Za-z_]\w*)", module.text)):
                users.setdefault(name, []).append(module)
        return users

    def mentioning(self, word: str, pattern: str = r"\b{}\b") -> list[Module]:
        """vLLM's modules that hold a word, in the surroundings that `pattern` gives."""
        wanted = re.compile(pattern.format(re.escape(word)), re.M)
        return [m for m in self.vllm if word in m.text and wanted.search(m.text)]

    def find(self, name: str, near: str) -> Symbol | None:
        """vLLM's top-level definition of `name` whose module is most like the module `near`."""
        homes = [m.name for m in self.mentioning(name, r"^(class |def |async def )?{}\b *[(:=\[]")]
        nearest = get_close_matches(near, homes, n=1, cutoff=0)
        return self.resolve(f"{nearest[0]}.{name}") if nearest else None
