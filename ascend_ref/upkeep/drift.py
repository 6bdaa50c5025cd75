# Exported from notebooks/upkeep/07_upgrade.md; last synced as 07b0c9777346.
"""`ascend-ref drift`: what in a plugin breaks between two versions of vLLM."""

import argparse
import ast
import gc
import json
import re
import sys
import tempfile
import textwrap
import traceback
from dataclasses import asdict, replace
from pathlib import Path

from ascend_ref.upkeep.findings import Finding, Upgrade
from ascend_ref.upkeep.hooks import broken_hooks
from ascend_ref.upkeep.plugin import Module, Reach, read_plugin
from ascend_ref.upkeep.releases import UpkeepError, obtain
from ascend_ref.upkeep.symbols import Symbols
from ascend_ref.upkeep.uses import broken_uses

OUR_PACKAGE = Path(__file__).resolve().parent.parent
CAUGHT_BY = {
    "module removed": "ImportError|ModuleNotFoundError",
    "import removed": "ImportError",
    "attribute removed": "AttributeError",
    "call changed": "TypeError",
}


def unhandled(module: Module, findings: list[Finding]) -> list[Finding]:
    """Drop the breaks that a `try` expects, and those in a fallback that is never needed."""

    def within(body: list[ast.stmt]) -> list[Finding]:
        return [f for f in findings if body[0].lineno <= f.line <= (body[-1].end_lineno or 0)]

    for attempt in (node for node in module.nodes if isinstance(node, ast.Try)):
        only_imports = all(isinstance(s, ast.Import | ast.ImportFrom) for s in attempt.body)
        for handler in (h for h in attempt.handlers if not isinstance(h.body[-1], ast.Raise)):
            catches = ast.unparse(handler.type) if handler.type else ""
            kinds = [k for k, by in CAUGHT_BY.items() if only_imports or re.search(by, catches)]
            expected = [finding for finding in within(attempt.body) if finding.kind in kinds]
            is_fallback = kinds and "vllm" in ast.unparse(attempt.body[0])
            dropped = expected or (within(handler.body) if is_fallback else [])
            findings = [finding for finding in findings if finding not in dropped]
    return findings


def notebook_line(module: Module, line: int, root: Path) -> str:
    """The notebook line behind a line of an exported module, when the notebooks are at hand."""
    header = re.match(r"# Exported from (\S+\.md)", module.text)
    if header is None or not (root / header[1]).is_file():
        return header[1] if header else ""
    *earlier, wanted = module.text.split("\n")[:line]
    matches, is_exported = [], False
    for number, text in enumerate((root / header[1]).read_text("utf-8-sig").split("\n"), 1):
        opens = text.split() == ["%%export", module.file]
        is_exported = opens or (is_exported and text[:3] != "```")
        matches += [f"{header[1]}:{number}"] if is_exported and text.rstrip() == wanted else []
    return next(iter(matches[earlier.count(wanted) :]), header[1])


def drift(folder: Path, old: str, new: str) -> list[Finding]:
    """Compare a plugin's footing on two vLLMs, each a release number, a wheel or a checkout."""
    root = top = folder = folder.resolve()
    while (root / "__init__.py").is_file():
        top, root = root, root.parent
    plugin = read_plugin(top, root)
    checked = [module for module in plugin if (root / module.file).is_relative_to(folder)]
    if not checked:
        raise UpkeepError(f"{folder} is not a folder with Python files in it")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        before, after = obtain(old, scratch / "old wheel"), obtain(new, scratch / "new wheel")
        reach = Reach(plugin, after.version)
        old_symbols = Symbols(before.package, plugin, Reach(plugin, before.version).dead)
        upgrade = Upgrade(plugin, reach, old_symbols, Symbols(after.package, plugin, reach.dead))
        found = broken_uses(upgrade, (before.package, after.package), scratch)
        found += broken_hooks(upgrade)
    # Two checks may see one break. The later check has more to say about it.
    distinct = sorted({(f.file, f.line, f.symbol.rpartition(".")[2]): f for f in found}.values())
    return [
        replace(finding, notebook=notebook_line(module, finding.line, root))
        for module in sorted(checked, key=lambda module: module.file)
        for finding in unhandled(module, [f for f in distinct if f.file == module.file])
    ]


def report(findings: list[Finding]) -> str:
    lines = []
    for finding in findings:
        lines += [f"{finding.file}:{finding.line}: {finding.kind}: {finding.symbol}"]
        details = {"why": finding.message, "old": finding.old, "new": finding.new}
        details |= {"try": finding.suggestion, "in": finding.notebook}
        for label, text in details.items():
            lines += textwrap.TextWrapper(100, f"{label:>7}: ", " " * 9).wrap(text)
    return "\n".join([*lines, f"{len(findings)} finding{'s' * (len(findings) != 1)}"])


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="ascend-ref drift", description=drift.__doc__)
    parser.epilog = "Exits with 0 when clean, 1 on findings and 2 when it could not check."
    add, plugin = parser.add_argument, "the plugin's package or repository (default: ascend_ref)"
    add("folder", metavar="PACKAGE_DIR", nargs="?", type=Path, default=OUR_PACKAGE, help=plugin)
    add("--from", dest="old", metavar="VERSION", required=True, help="where it works")
    add("--to", dest="new", metavar="VERSION", required=True, help="where it should")
    add("--json", action="store_true", help="print the findings as a JSON list")
    options = parser.parse_args(argv)
    gc.set_threshold(200_000)  # syntax trees are millions of objects, and none of them is garbage
    try:
        findings = drift(options.folder, options.old, options.new)
    except (UpkeepError, OSError) as error:
        print(f"ascend-ref drift: could not check: {error}", file=sys.stderr)
        return 2
    except Exception:  # Python would exit with 1, which here means "checked, and found something"
        traceback.print_exc()
        return 2
    print(json.dumps(list(map(asdict, findings)), indent=1) if options.json else report(findings))
    return 1 if findings else 0
