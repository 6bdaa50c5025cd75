# Exported from notebooks/upkeep/07_upgrade.md; last synced as 4d01f27b21fb.
"""`ascend-ref bump`: move a checkout of this project to a new vLLM, CANN or PTA."""

import argparse
import difflib
import re
import sys
import tomllib
from dataclasses import asdict, replace
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement

from ascend_ref.upkeep.drift import drift, report
from ascend_ref.upkeep.releases import UpkeepError, fetch, parse_version
from ascend_ref.versions import Versions, build_stamp, minor_of

VERSIONS = "ascend_ref/versions.toml"
DERIVED = ("pyproject.toml", "README.md", ".github/workflows/*.yml")  # these cannot read VERSIONS


def spellings(versions: Versions) -> list[str]:
    """Every way in which a derived file may write a pinned version."""
    _, (major, minor) = versions.window
    return [
        versions.vllm_requirement,
        f"vLLM {versions.vllm_oldest} and {major}.{minor}",
        versions.vllm_main_commit,
        *(f"{name}{versions.vllm_version}" for name in ("vllm==", "vLLM ", "tag/v", "--branch v")),
        *(f"{name}{versions.torch_version}" for name in ("torch==", "torch ")),
        *(f"{name}{versions.pta_version}" for name in ("torch-npu==", "torch_npu ", "PTA ")),
        f"CANN {versions.cann_version}",
    ]


def respell(text: str, old: Versions, new: Versions) -> str:
    table = dict(zip(spellings(old), spellings(new), strict=True))
    pattern = rf"\b({'|'.join(map(re.escape, table))})(?!\.?\w)"
    return re.sub(pattern, lambda match: table[match[0]], text)


def release(project: str, wanted: str) -> tuple[Path, Distribution]:
    if (version := parse_version(wanted)) is None:
        raise UpkeepError(f"{wanted} is not a release number of {project}")
    folder = fetch(project, version)
    return folder, Distribution.at(next(folder.glob("*.dist-info")))


def torch_needed_by(distribution: Distribution) -> str:
    """The one release of torch that a wheel is built for, without `+cpu` or `.*`."""
    for requirement in map(Requirement, distribution.requires or ()):
        for pin in requirement.specifier if requirement.name == "torch" else ():
            if pin.operator == "==":
                return pin.version.removesuffix(".*").partition("+")[0]
    raise UpkeepError(f"{distribution.name} {distribution.version} does not pin a torch release")


def resolve(old: Versions, vllm: str, pta: str, cann: str) -> Versions:
    """The whole set that three choices imply, if it can be installed together."""
    if not re.fullmatch(r"\d+\.\d+\.\w+(\.\w+)?", cann, re.ASCII):
        raise UpkeepError(f"{cann} is not a CANN version, such as {old.cann_version}")
    (folder, engine), (_, adapter) = release("vllm", vllm), release("torch-npu", pta)
    torch = torch_needed_by(engine)
    if torch != (other := torch_needed_by(adapter)):
        raise UpkeepError(
            f"vLLM {engine.version} needs torch {torch}, but PTA {adapter.version} needs torch "
            f"{other}. Choose a --pta for torch {torch}: pip index versions torch-npu"
        )
    advice = re.search(r"Install CANN (\d+\.\d+\.\w+)", adapter.read_text("METADATA") or "")
    if advice and (minor_of(cann) or ()) < (minor_of(advice[1]) or ()):
        raise UpkeepError(f"PTA {adapter.version} asks for CANN {advice[1]}, and {cann} is older")
    if (commit := build_stamp(folder / "vllm", "commit_id")) is None:
        raise UpkeepError(f"vLLM {engine.version} does not record its commit")
    commit = commit.removeprefix("g")
    new = Versions(engine.version, old.vllm_oldest, commit, torch, adapter.version, cann)
    _, (major, minor) = new.window
    oldest = f"{major}.{minor - 1}" if minor else "{}.{}".format(*old.window[1])
    return new if new.window == old.window else replace(new, vllm_oldest=oldest)


def edits(root: Path, old: Versions, new: Versions) -> dict[Path, tuple[str, str]]:
    """Each file that changes, before and after. Line endings and comments are kept."""
    changes = {}
    for path in (path for pattern in (VERSIONS, *DERIVED) for path in sorted(root.glob(pattern))):
        before = path.read_bytes().decode()
        after = respell(before, old, new)
        for key, value in asdict(new).items() if path == root / VERSIONS else ():
            after = re.sub(rf"""(\b{key}\s*=\s*)["'].*?["']""", rf'\1"{value}"', after)
        if after != before:
            changes[path] = before, after
    return changes


def bump(root: Path, vllm: str | None, pta: str | None, cann: str | None, write: bool) -> int:
    old = Versions(**tomllib.loads((root / VERSIONS).read_text(encoding="utf-8-sig")))
    new = resolve(old, vllm or old.vllm_version, pta or old.pta_version, cann or old.cann_version)
    findings = drift(root / "ascend_ref", old.vllm_version, new.vllm_version)
    for path, (before, after) in edits(root, old, new).items():
        name, lines = path.relative_to(root), (before.splitlines(), after.splitlines())
        print(*difflib.unified_diff(*lines, f"a/{name}", f"b/{name}", n=0, lineterm=""), sep="\n")
        if write:
            path.write_bytes(after.encode())
    print(f"\nDrift from vLLM {old.vllm_version} to {new.vllm_version}:\n{report(findings)}")
    if (new.pta_version, new.cann_version) != (old.pta_version, old.cann_version):
        print("No wheel states its exact CANN: confirm the pair in torch_npu's COMPATIBILITY page.")
    return 1 if findings else 0


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="ascend-ref bump", description=__doc__)
    for name in ("vllm", "cann", "pta"):
        parser.add_argument(f"--{name}", metavar="VERSION", help="default: as it is")
    parser.add_argument("--dry-run", action="store_true", help="show the changes but make none")
    options = parser.parse_args(argv)
    if not (options.vllm or options.cann or options.pta):
        parser.error("give at least one of --vllm, --cann and --pta")
    try:
        for root in (Path.cwd(), *Path.cwd().parents):
            if (root / VERSIONS).is_file() and (root / "pyproject.toml").is_file():
                return bump(root, options.vllm, options.pta, options.cann, not options.dry_run)
        raise UpkeepError("run it inside a checkout of ascend_ref")
    except (UpkeepError, OSError) as error:
        print(f"ascend-ref bump: {error}", file=sys.stderr)
        return 2
