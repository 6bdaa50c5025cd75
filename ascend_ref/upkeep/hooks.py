# Exported from notebooks/upkeep/06_hooks.md; last synced as 89439599c51c.
"""Breaks where vLLM uses the plugin: subclasses, monkey patches and stand-in classes."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from inspect import Parameter, Signature

from ascend_ref.upkeep.findings import Finding, Upgrade
from ascend_ref.upkeep.plugin import Module
from ascend_ref.upkeep.symbols import Function, Symbol, Symbols

Place = tuple[Module, ast.AST]
Call = tuple[int, tuple[str, ...]]  # how many arguments go by position, and which by keyword


def signature(function: Function, bound: bool) -> Signature:
    """A function's parameters as its caller sees them, without `self` if it is bound."""
    args, parameters = function.args, []
    positional = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    for kind, group, values in (
        (Parameter.POSITIONAL_OR_KEYWORD, positional[bound:], defaults[bound:]),
        (Parameter.VAR_POSITIONAL, [args.vararg], [None]),
        (Parameter.KEYWORD_ONLY, args.kwonlyargs, args.kw_defaults),
        (Parameter.VAR_KEYWORD, [args.kwarg], [None]),
    ):
        for arg, value in zip(group, values, strict=True):
            default = None if value else Parameter.empty
            parameters += [Parameter(arg.arg, kind, default=default)] if arg else []
    return Signature(parameters)


def failure(call: Call, theirs: Signature, mine: Signature) -> str | None:
    """How a call that suits vLLM's function goes wrong in the plugin's, if it does."""
    count, keywords = call
    values = list(theirs.parameters)[:count]
    try:
        theirs.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return None  # a call to some other function of the same name
    try:
        received = mine.bind(*values, **dict.fromkeys(keywords)).arguments
    except TypeError as error:
        return str(error)
    for name, value in received.items():
        if isinstance(value, str) and value != name and value in mine.parameters:
            return f"receives '{value}' as '{name}'"
    return None


def fullest_call(theirs: Signature) -> Call:
    """Every parameter given: by position if it is required and may be, otherwise by keyword."""
    starred = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    named = [p for p in theirs.parameters.values() if p.kind not in starred]
    count = sum(p.kind == p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in named)
    return count, tuple(p.name for p in named[count:])


def call_at(text: str, start: int) -> ast.Call | None:
    """Parse the one call whose parenthesis opens at `start`: far cheaper than its whole file."""
    depth = 0
    for bracket in re.finditer(r"[()]", text[start : start + 4000]):
        depth += 1 if bracket[0] == "(" else -1
        if depth == 0:
            with suppress(SyntaxError):
                call = ast.parse("f" + text[start : start + bracket.end()], mode="eval").body
                return call if isinstance(call, ast.Call) else None
            break
    return None


def calls_in(symbols: Symbols, target: Symbol, theirs: Signature, replaced: set[str]) -> set[Call]:
    """The ways in which vLLM calls a function of this name, outside the `replaced` methods."""
    name = target.owner.rpartition(".")[2] if target.short == "__init__" else target.short
    calls, is_seen, is_indirect = set(), False, name.startswith("forward")
    for text in (module.text for module in symbols.vllm if name in module.text):
        for match in re.finditer(rf"{name}\(", text):
            before = text[max(match.start() - 8, 0) : match.start()]
            is_call = not re.search(r"(\w|def |class |super\(\)\.)\Z", before)
            if not is_call or (call := call_at(text, match.end() - 1)) is None:
                continue
            is_seen = True
            caller = text.rfind("\n    def ", 0, match.start()) + len("\n    def ")
            if before.endswith("self.") and text[caller : text.find("(", caller)] in replaced:
                continue
            keywords = tuple(keyword.arg or "*" for keyword in call.keywords)
            if "*" in keywords or any(isinstance(a, ast.Starred) for a in call.args):
                is_indirect = True
            else:
                calls.add((len(call.args), keywords))
    return calls | {fullest_call(theirs)} if is_indirect or not is_seen else calls


def counterpart(symbols: Symbols, owner: Symbol | None, name: str) -> Symbol | None:
    """vLLM's function `owner.name`, or the method to which it merely passes its arguments."""
    target = owner and symbols.member(owner, name)
    if not owner or not target or not target.is_vllm or not isinstance(target.node, Function):
        return None
    match target.node.body[-1]:
        case ast.Return(ast.Call(ast.Attribute(ast.Name("self"), other), [ast.Starred()])):
            return counterpart(symbols, owner, other) if other != name else target
    return None if target.is_property else target


def failures(symbols: Symbols, target: Symbol | None, mine: Symbol, is_patch: bool) -> set[str]:
    """How vLLM's calls to `target` go wrong when `mine` takes its place."""
    if not (target and isinstance(target.node, Function) and isinstance(mine.node, Function)):
        return set()
    bound = target.owner != target.module.name and not target.is_marked("staticmethod")
    theirs = signature(target.node, bound)
    ours = signature(mine.node, bound if is_patch else not mine.is_marked("staticmethod"))
    if ours == theirs:
        return set()
    own = symbols.resolve(mine.owner)
    replaced = {
        name
        for name in (symbols.scope(own) if own and not is_patch else ())
        if not re.search(rf"(super\(.*\)|[A-Z]\w*)\.{name}\(", mine.module.text)  # calls vLLM's
    }
    calls = calls_in(symbols, target, theirs, replaced)
    return {why for call in calls if (why := failure(call, theirs, ours))}


def too_narrow(
    upgrade: Upgrade, kind: str, owner: Symbol, name: str, mine: Symbol, at: Place
) -> Iterator[Finding]:
    """Report `mine` if it replaces `owner.name` and cannot take the new vLLM's calls."""
    target = counterpart(upgrade.new, owner, name)
    now = failures(upgrade.new, target, mine, kind == "patch")
    if now and at[1] not in upgrade.old.dead:
        earlier = counterpart(upgrade.old, upgrade.earlier(owner), name)
        before = failures(upgrade.old, earlier, mine, kind == "patch")
        never_fitted = any(name == "forward" or re.match("missing|receives", why) for why in before)
        has_own_caller = name == "forward" or name in upgrade.called
        now = set() if never_fitted and has_own_caller else now - before
    if now and target:
        message = f"vLLM's call to {mine.short} fails: {'; '.join(sorted(now))}"
        yield upgrade.finding(*at, target.name, f"{kind} signature", message)


def override_breaks(upgrade: Upgrade, subclass: Symbol) -> Iterator[Finding]:
    old, new = upgrade.old, upgrade.new
    bases = [base for base in new.ancestry(subclass) if base.is_vllm]
    for name, (node, *_) in new.scope(subclass).items() if bases else ():
        is_our_own_constructor = name == "__init__" and subclass.short in upgrade.called
        if not isinstance(node, Function) or is_our_own_constructor:
            continue
        at = subclass.module, node
        if base := next((base for base in bases if new.member(base, name)), None):
            method = subclass.child(name, node)
            yield from too_narrow(upgrade, "override", base, name, method, at)
        elif f"self.{name}" not in subclass.module.text:
            for base in [b for b in bases if counterpart(old, upgrade.earlier(b), name)][:1]:
                message = f"vLLM no longer calls {name}, so this override has no effect"
                found = upgrade.finding(*at, f"{base.name}.{name}", "hook renamed", message)
                heir = found.suggestion.rpartition(".")[2]
                yield from [found] if heir and heir not in new.scope(subclass) else []


def unimplemented(symbols: Symbols, subclass: Symbol) -> dict[str, Symbol]:
    members = filter(None, (symbols.member(subclass, name) for name in symbols.names(subclass)))
    return {m.short: m for m in members if m.is_vllm and m.is_marked("abstractmethod")}


def abstract_breaks(upgrade: Upgrade, subclass: Symbol) -> Iterator[Finding]:
    before = unimplemented(upgrade.old, subclass)
    for name, method in unimplemented(upgrade.new, subclass).items():
        if name not in before:
            at, message = (subclass.module, subclass.node), f"{subclass.short} must define {name}"
            yield upgrade.finding(*at, method.name, "abstract method", message)


def stand_in_breaks(
    upgrade: Upgrade, mine: Symbol, theirs: Symbol, holder: str, at: Place
) -> Iterator[Finding]:
    """Check a class that takes the place of one of vLLM's without inheriting from it."""
    old, new = upgrade.old, upgrade.new
    if not theirs.is_vllm or theirs in new.ancestry(mine) or new.member(mine, "__getattr__"):
        return
    before = upgrade.earlier(theirs)
    for name in new.names(theirs):
        if method := new.member(mine, name):
            if name != "__init__" and not method.is_vllm:
                place = method.module, method.node
                yield from too_narrow(upgrade, "stand-in", theirs, name, method, place)
        elif before and not old.member(before, name):
            # A name that is new to all of vLLM is this class's, whatever it is read from.
            receiver = holder if name in old.users else r"(?<!\bself)"
            if new.mentioning(name, receiver + r"\.{}\b"):
                message = f"{mine.short} stands in for vLLM's {theirs.short} but lacks {name}"
                yield upgrade.finding(*at, f"{theirs.name}.{name}", "stand-in member", message)


def held_classes(symbols: Symbols, owner: Symbol, name: str) -> Iterator[tuple[Symbol, Place]]:
    """The classes that `owner` constructs, or declares, for its attribute `name`."""
    for node in symbols.scope(owner).get(name, ()):
        made = getattr(getattr(node, "value", None), "func", None)
        held = symbols.evaluate(owner.module, made or getattr(node, "annotation", node))
        if held and isinstance(held.node, ast.ClassDef):
            yield held, (owner.module, node)


def attribute_breaks(upgrade: Upgrade, subclass: Symbol) -> Iterator[Finding]:
    """Find the stand-ins that a subclass keeps in attributes that it inherits."""
    new = upgrade.new
    for name in new.scope(subclass):
        for mine, at in held_classes(new, subclass, name):
            for base in new.ancestry(subclass)[1:] if not mine.is_vllm else ():
                for theirs, _ in list(held_classes(new, base, name))[:1]:
                    yield from stand_in_breaks(upgrade, mine, theirs, name, at)


def patch_breaks(
    upgrade: Upgrade, at: Place, owner: ast.expr, name: str, value: ast.expr
) -> Iterator[Finding]:
    """Check the monkey patch `owner.name = value`."""
    new, module = upgrade.new, at[0]
    match value:
        case ast.Call(ast.Name("staticmethod" | "classmethod"), [function]):
            value = function
    patched = new.evaluate(module, owner)
    if not (patched and patched.is_vllm):
        return
    mine, theirs = new.evaluate(module, value), new.member(patched, name)
    if theirs is None:
        before = upgrade.old.evaluate(module, owner)
        if before and upgrade.old.member(before, name):
            message = f"{patched.name} no longer has `{name}`, so this patch has no effect"
            yield upgrade.finding(*at, f"{patched.name}.{name}", "patch target removed", message)
    elif mine and not mine.is_vllm:
        if isinstance(mine.node, ast.ClassDef):
            yield from stand_in_breaks(upgrade, mine, theirs, r"(?<!\bself)", at)
            patched, name, mine = theirs, "__init__", new.member(mine, "__init__") or mine
        yield from too_narrow(upgrade, "patch", patched, name, mine, at)


def broken_hooks(upgrade: Upgrade) -> Iterator[Finding]:
    parents = {parent for symbol in upgrade.classes for parent in upgrade.new.ancestry(symbol)[1:]}
    for subclass in upgrade.classes:
        yield from override_breaks(upgrade, subclass)
        yield from attribute_breaks(upgrade, subclass)
        if subclass not in parents or subclass.short in upgrade.called:  # else it is only a base
            yield from abstract_breaks(upgrade, subclass)
    for module, node in upgrade.live_nodes():
        match node:
            case ast.Assign([ast.Attribute(owner, name)], value):
                yield from patch_breaks(upgrade, (module, node), owner, name, value)
            case ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), value]):
                yield from patch_breaks(upgrade, (module, node), owner, name, value)
