# Exported from notebooks/upkeep/04_names.md; last synced as 3ba03c15db95.
"""What drift reports, and the two sides that it compares."""

import ast
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches
from functools import cached_property

from ascend_ref.upkeep.plugin import Module, Reach, last_name
from ascend_ref.upkeep.symbols import Symbol, Symbols


@dataclass(frozen=True, order=True)
class Finding:
    file: str
    line: int
    symbol: str  # the name in vLLM that changed
    kind: str
    message: str
    old: str = ""
    new: str = ""
    suggestion: str = ""
    notebook: str = ""


def form(symbols: Symbols, symbol: Symbol | None) -> str:
    """A definition in one line."""
    match node := symbol and symbol.node:
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            prefix = "@property " if symbol and symbol.is_property else ""
            returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
            return f"{prefix}{node.name}({ast.unparse(node.args)}){returns}"
        case ast.ClassDef(name) if symbol:
            if constructor := symbols.member(symbol, "__init__"):
                return form(symbols, constructor).replace("__init__", f"class {name}", 1)
            fields = [
                f"{last_name(field.target)}{'=...' if field.value else ''}"
                for parent in reversed(symbols.ancestry(symbol))
                for field in ast.iter_child_nodes(parent.node)
                if isinstance(field, ast.AnnAssign)
            ]
            return f"class {name}({', '.join(fields)})"
        case ast.stmt():
            return textwrap.shorten(ast.unparse(node), 160)
    return f"module {symbol.name}" if symbol else ""


@dataclass
class Upgrade:
    """A plugin between two versions of vLLM."""

    plugin: list[Module]
    reach: Reach  # under the new version
    old: Symbols
    new: Symbols

    def live_nodes(self) -> Iterator[tuple[Module, ast.AST]]:
        return ((m, node) for m in self.plugin for node in m.nodes if node not in self.reach.dead)

    @cached_property
    def called(self) -> set[str]:
        """The names that the plugin itself calls, or puts in a variable to call."""
        names = set()
        for _, node in self.live_nodes():
            match node:
                case ast.Call(callee) | ast.Assign([ast.Name()], ast.Name() as callee):
                    names.add(last_name(callee))
        return names

    @cached_property
    def classes(self) -> list[Symbol]:
        nodes = self.live_nodes()
        return [Symbol(f"{m.name}.{n.name}", m, n) for m, n in nodes if isinstance(n, ast.ClassDef)]

    def earlier(self, symbol: Symbol) -> Symbol | None:
        """What a symbol of the new vLLM was in the old one, where it may have lived elsewhere."""
        if found := self.old.resolve(symbol.name):
            return found
        top, *rest = symbol.name.removeprefix(f"{symbol.module.name}.").split(".")
        home = self.old.find(top, near=symbol.module.name)
        return home and self.old.resolve(".".join([home.name, *rest]))

    def finding(self, module: Module, node: ast.AST, name: str, kind: str, message: str) -> Finding:
        """A finding about vLLM's `name`, with what it was and what it has become."""
        after = self.new.resolve(name)
        before = self.earlier(after) if after else self.old.resolve(name)
        forms = form(self.old, before), form(self.new, after)
        line, suggestion = getattr(node, "lineno", 1), "" if after else self.suggest(name)
        return Finding(module.file, line, name, kind, message, *forms, suggestion)

    def suggest(self, lost: str) -> str:
        """Where a name went: to the same name elsewhere, or to a new name beside it."""
        owner, _, name = lost.rpartition(".")
        if lost in self.old.modules:
            fresh = self.new.modules.keys() - self.old.modules.keys()
            return "".join(get_close_matches(lost, [m for m in fresh if m.endswith(f".{name}")], 1))
        before, after = self.old.resolve(owner), self.new.resolve(owner)
        is_top_level = before is None or isinstance(before.node, ast.Module)
        if is_top_level and (moved := self.new.find(name, near=owner)):
            return moved.name
        was, now = self.old.names(before), self.new.names(after)
        added = [other for other in now if other not in was]
        heirs = get_close_matches(name, added, n=1, cutoff=0.65)
        for _, start, stop, first, last in SequenceMatcher(None, was, now).get_opcodes():
            if name in was[start:stop] and stop - start < 4:  # its very place is evidence too
                heirs += get_close_matches(name, set(now[first:last]) & set(added), 1, cutoff=0.4)
        return f"{owner}.{heirs[0]}" if heirs else ""
