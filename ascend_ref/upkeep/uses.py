# Exported from notebooks/upkeep/05_uses.md; last synced as 9995085c3e2e.
"""Breaks where the plugin uses vLLM: what the type checker objects to only on the new version."""

import ast
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ascend_ref.upkeep.checker import Checker, Diagnostic
from ascend_ref.upkeep.findings import Finding, Upgrade, form
from ascend_ref.upkeep.plugin import Module, last_name
from ascend_ref.upkeep.symbols import Function, Symbol, bindings

ATTRIBUTE_RULES = ("missing-attribute", "missing-union-attribute")
CALL_RULES = (
    *("missing-argument", "unknown-argument", "too-many-positional-arguments"),
    *("parameter-already-assigned", "positional-only-parameter-as-kwarg"),
)
BUILT = re.compile(r"vllm\.(_version|\w*_C\w*)\b")  # made by the build, so absent from sources
SHAPE_RULES = (
    *("not-callable", "not-iterable", "not-subscriptable"),
    *("index-out-of-bounds", "invalid-base"),
)


def identity(diagnostic: Diagnostic) -> object:
    """What makes two diagnostics the same one. Type names in a message change harmlessly."""
    about = re.findall(r"`(\w+)`", diagnostic.message) if diagnostic.rule in CALL_RULES else []
    return diagnostic.rule, diagnostic.start, diagnostic.end, *about


def enclosing(module: Module, diagnostic: Diagnostic) -> list[ast.expr | ast.stmt]:
    """The expressions and statements around a diagnostic, innermost first."""
    return [
        node
        for node in reversed(module.nodes)
        if isinstance(node, ast.expr | ast.stmt)
        and (node.lineno, node.col_offset) <= diagnostic.start
        and diagnostic.end <= (node.end_lineno, node.end_col_offset)
    ]


@dataclass
class Uses:
    upgrade: Upgrade
    old: Checker
    new: Checker

    def findings(self) -> Iterator[Finding]:
        with ThreadPoolExecutor() as pool:
            before, after = pool.map(Checker.diagnostics, (self.old, self.new))
        for module in self.upgrade.plugin:
            known = set(map(identity, before[module.file]))
            for diagnostic in after[module.file]:
                is_fresh = identity(diagnostic) not in known
                if not is_fresh and diagnostic.rule not in CALL_RULES:
                    continue
                nodes = enclosing(module, diagnostic)
                if not nodes or nodes[0] in self.upgrade.reach.dead:
                    continue
                # Code that the old version never ran has no earlier errors to excuse it.
                if is_fresh or nodes[0] in self.upgrade.old.dead:
                    yield from self.explain(module, diagnostic, nodes)

    def definition(self, module: Module, node: ast.expr, new: bool = False) -> Symbol | None:
        checker, symbols = (self.new, self.upgrade.new) if new else (self.old, self.upgrade.old)
        while isinstance(node, ast.Call | ast.Subscript | ast.Await):
            node = node.func if isinstance(node, ast.Call) else node.value
        places = checker.definitions(module.file, node) if last_name(node) else []
        return next(filter(None, (symbols.defined_at(*place) for place in places)), None)

    def explain(
        self, module: Module, diagnostic: Diagnostic, nodes: list[ast.expr | ast.stmt]
    ) -> Iterator[Finding]:
        """Trace a diagnostic to the name in vLLM that changed, or drop it if there is none."""
        rule, node, upgrade = diagnostic.rule, nodes[0], self.upgrade
        message = diagnostic.message.partition("\n")[0]
        if rule in ATTRIBUTE_RULES and isinstance(node, ast.Attribute):
            symbol = self.definition(module, node)
            defines_it = isinstance(node.ctx, ast.Store) and last_name(node.value) == "self"
            if defines_it or (symbol and self.may_be_ours(symbol, node)):
                return
            if symbol and not upgrade.new.resolve(symbol.name):
                yield upgrade.finding(module, node, symbol.name, "attribute removed", message)
            elif rule == "missing-attribute":
                is_container = re.match(r"Object of type `(dict|list|tuple)\[[^|]*`", message)
                if symbol := self.retyped(module, node.value) or (symbol if is_container else None):
                    yield upgrade.finding(module, node, symbol.name, "type changed", message)
        elif rule in CALL_RULES or rule == "invalid-argument-type":
            calls = [call for call in nodes if isinstance(call, ast.Call)]
            is_whole = (node.lineno, node.col_offset) == diagnostic.start
            is_argument = rule != "missing-argument" and is_whole and calls[:1] == [node]
            for call in calls[is_argument:][:1]:
                symbol = self.definition(module, call, new=True) or self.vllm_base(module, call)
                if symbol is None or self.may_be_ours(symbol, call.func):
                    continue
                if rule in CALL_RULES or self.is_reordered(symbol, call, node):
                    yield upgrade.finding(module, call, symbol.name, "call changed", message)
        elif "read-only" in message and isinstance(node, ast.Attribute):
            # To the checker, `self.name = ...` is its own definition, so we look in the bases.
            bases = (b for c in upgrade.classes if c.node in nodes for b in upgrade.new.ancestry(c))
            inherited = (upgrade.new.member(base, node.attr) for base in bases if base.is_vllm)
            if symbol := self.retyped(module, node) or next(filter(None, inherited), None):
                yield upgrade.finding(module, node, symbol.name, "type changed", message)
        elif (rule in SHAPE_RULES and "`None`" not in message) or "unpack" in message:
            source = getattr(nodes[1], "value", node) if "unpack" in message else node
            if isinstance(source, ast.expr) and (symbol := self.retyped(module, source)):
                yield upgrade.finding(module, node, symbol.name, "type changed", message)

    def may_be_ours(self, member: Symbol, use: ast.expr) -> bool:
        """Whether a field of vLLM's type may hold a class of the plugin's that has this member."""
        new, owner = self.upgrade.new, member.owner.rpartition(".")[2]
        return isinstance(getattr(use, "value", None), ast.Attribute) and any(
            member.short in new.scope(ours) and owner in (base.short for base in new.ancestry(ours))
            for ours in self.upgrade.classes
        )

    def vllm_base(self, module: Module, call: ast.Call) -> Symbol | None:
        """The class of vLLM's whose fields a dataclass of the plugin's inherits."""
        new = self.upgrade.new
        callee = new.evaluate(module, call.func)
        bases = new.ancestry(callee) if callee and not new.member(callee, "__init__") else []
        return next((base for base in bases if base.is_vllm), None)

    def retyped(self, module: Module, node: ast.expr) -> Symbol | None:
        """The name in vLLM that a value comes from, if its definition has changed."""
        before, after = self.definition(module, node), self.definition(module, node, new=True)
        changed = form(self.upgrade.old, before) != form(self.upgrade.new, after)
        return before if changed else None

    def is_reordered(self, callee: Symbol, call: ast.Call, argument: Any) -> bool:
        """Whether a positional argument now lands in a parameter of another name."""
        landings = []
        for symbols in (self.upgrade.old, self.upgrade.new):
            symbol = symbols.resolve(callee.name)
            symbol = symbol and (symbols.member(symbol, "__init__") or symbol)
            if symbol and isinstance(symbol.node, Function):
                names = [a.arg for a in symbol.node.args.args if a.arg not in ("self", "cls")]
                landings.append(dict(zip(call.args, names, strict=False)).get(argument))
        return len(set(landings)) > 1


def lost_imports(upgrade: Upgrade) -> Iterator[Finding]:
    """Imports that fail, be they statements or dotted strings such as a worker's class path."""
    old, new = upgrade.old, upgrade.new
    for module, node in upgrade.live_nodes():
        match node:
            case ast.ImportFrom(source, aliases, 0):
                names = [f"{source}.{alias.name}".removesuffix(".*") for alias in aliases]
            case ast.Import(aliases):
                names = [alias.name for alias in aliases]
            case ast.Constant(str(text)) if re.fullmatch(r"vllm(\.\w+)+[.:]\w+", text):
                names = [text.replace(":", ".")]
            case _:
                continue
        names = [name for name in names if name.startswith("vllm.") and not BUILT.match(name)]
        was_skipped = node in old.dead and isinstance(node, ast.stmt)
        lost = [n for n in names if not new.resolve(n) and (was_skipped or old.resolve(n))]
        source = getattr(node, "module", None)
        if lost and source and source not in new.modules:
            found = upgrade.finding(module, node, source, "module removed", f"{source} is gone")
            moved = ", ".join(filter(None, map(upgrade.suggest, lost)))
            yield replace(found, suggestion=moved or found.suggestion)
            continue
        for name in lost:
            kind = "module removed" if name in old.modules else "import removed"
            yield upgrade.finding(module, node, name, kind, f"{name} cannot be imported")


def lost_attributes(upgrade: Upgrade) -> Iterator[Finding]:
    """Attributes that a type checker lets by: of lazy modules, aliases and untyped values."""
    old, new = upgrade.old, upgrade.new
    own = {name for symbol in upgrade.classes for name in new.scope(symbol)}
    reads = []
    for module, node in upgrade.live_nodes():
        match node:
            case ast.Attribute(_, _, ast.Load()):
                reads.append((module, node))
            case ast.Attribute(_, name):
                own.add(name)
            case ast.Call(ast.Name("hasattr"), [_, ast.Constant(str(name))]):
                own.add(name)
    for module, node in (read for read in reads if read[1].attr not in own):
        name, owners = node.attr, []
        if symbol := old.evaluate(module, node):
            has_owner = symbol.is_vllm and new.evaluate(module, node.value)
            if has_owner and not new.evaluate(module, node):
                owners = [symbol.owner]
        elif name in old.users and name not in new.users and not new.mentioning(name):
            owners = [
                f"{home.name}.{owner.name}"
                for home in old.mentioning(name)
                for owner in home.tree.body
                if isinstance(owner, ast.ClassDef) and name in dict(bindings(owner))
            ]
        for owner in owners[:1]:
            message = f"{owner} no longer has `{name}`"
            yield upgrade.finding(module, node, f"{owner}.{name}", "attribute removed", message)


def broken_uses(upgrade: Upgrade, packages: tuple[Path, Path], scratch: Path) -> list[Finding]:
    texts = {module.file: upgrade.reach.text(module) for module in upgrade.plugin}
    with (
        closing(Checker(scratch / "old", packages[0], texts)) as old,
        closing(Checker(scratch / "new", packages[1], texts)) as new,
    ):
        typed = list(Uses(upgrade, old, new).findings())
    return [*lost_attributes(upgrade), *reversed(typed), *lost_imports(upgrade)]
