# Exported from notebooks/upkeep/03_reading_a_plugin.md; last synced as da56e5cbf319.
"""Get the sources and metadata of a release without installing or running it."""

import os
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_version
from packaging.version import InvalidVersion, Version

from ascend_ref.cache import own_folders
from ascend_ref.versions import build_stamp

UNRELEASED = Version("9999")  # an untagged checkout counts as newer than every release
# Only the Python files are read, so any Linux wheel will do, on any machine.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 50))]


class UpkeepError(Exception):
    """The job could not be done; the message says why."""


def parse_version(text: str | None) -> Version | None:
    try:
        return Version(text or "")
    except InvalidVersion:
        return None


def unpack(wheel: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(wheel) as archive:
            wanted = (".py", ".pyi", ".dist-info/METADATA")
            archive.extractall(folder, [n for n in archive.namelist() if n.endswith(wanted)])
    except zipfile.BadZipFile:
        raise UpkeepError(f"{wheel} is not a wheel") from None


def fetch(project: str, version: Version) -> Path:
    """The cached folder of a release's sources and METADATA, downloaded by pip if need be."""
    name = f"releases/{project}-{canonicalize_version(version)}"
    usable = (r / name for r in own_folders() if os.access(r, os.W_OK) or (r / name).is_dir())
    if (folder := next(usable, None)) is None:
        raise UpkeepError("there is nowhere to keep a release. Name a folder in XDG_CACHE_HOME")
    if folder.is_dir():
        return folder
    print(f"Fetching {project} {version}...", file=sys.stderr)
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        pip = [sys.executable, "-I", "-m", "pip", "download", f"{project}=={version}", "--no-deps"]
        pip += ["--only-binary=:all:", "--ignore-requires-python", "--no-cache-dir", "-d", scratch]
        pip += [f"--platform={platform}" for platform in PLATFORMS]
        done = subprocess.run(pip, capture_output=True, text=True)
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2]
            raise UpkeepError(f"pip could not fetch {project} {version}: {reason}")
        unpack(next(Path(scratch).glob("*.whl")), Path(scratch, "sources"))
        if not folder.is_dir():  # another run may have finished first
            Path(scratch, "sources").rename(folder)
    return folder


@dataclass(frozen=True)
class Vllm:
    package: Path  # the folder that holds vLLM's __init__.py
    version: Version


def obtain(wanted: str, scratch: Path) -> Vllm:
    """vLLM's sources, given a release number, a wheel or a checkout."""
    path = Path(wanted).expanduser()
    if path.is_file():
        unpack(path, scratch)
        path = scratch
    elif not path.is_dir():
        if (release := parse_version(wanted)) is None:
            raise UpkeepError(f"{wanted} is not a release number, a wheel or a checkout of vLLM")
        path = fetch("vllm", release)
    package = (path / "vllm" if (path / "vllm").is_dir() else path).resolve()
    if package.name != "vllm" or not (package / "__init__.py").is_file():
        raise UpkeepError(f"{wanted} holds no vllm package")
    stamp = build_stamp(package, "version")
    if stamp is None and (info := next(package.parent.glob("vllm-*.dist-info"), None)):
        stamp = info.stem.removeprefix("vllm-")
    if stamp is None and (package.parent / ".git").exists():
        describe = ["git", "-C", str(package), "describe", "--tags", "--exact-match"]
        stamp = subprocess.run(describe, capture_output=True, text=True).stdout
    version = parse_version(stamp)
    is_tagged = version is not None and not version.is_devrelease
    return Vllm(package, Version(version.public) if version and is_tagged else UNRELEASED)
