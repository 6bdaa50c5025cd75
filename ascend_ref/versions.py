# Exported from notebooks/upkeep/01_versions.md; last synced as 8540dedd0ede.
"""The versions that this release is built for, and whether the vLLM at hand is among them."""

import json
import os
import re
import tomllib
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path


def minor_of(version: str) -> tuple[int, int] | None:
    """A version's first two numbers, or None if it has none, as with an untagged "dev" build."""
    match = re.match(r"v?(\d+)\.(\d+)", version)
    return (int(match[1]), int(match[2])) if match else None


@dataclass(frozen=True)
class Versions:
    """The contents of versions.toml."""

    vllm_version: str
    vllm_oldest: str  # the older minor release of the supported window
    vllm_main_commit: str
    torch_version: str
    pta_version: str
    cann_version: str

    @property
    def window(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The oldest and the newest minor release of vLLM that are supported."""
        oldest, newest = minor_of(self.vllm_oldest), minor_of(self.vllm_version)
        assert oldest and newest
        return oldest, newest

    @property
    def vllm_requirement(self) -> str:
        """The window as pip reads it."""
        _, (major, minor) = self.window
        return f"vllm>={self.vllm_oldest},<{major}.{minor + 1}"

    def supports(self, vllm_version: str) -> bool:
        oldest, newest = self.window
        return oldest <= (minor_of(vllm_version) or (0, 0)) <= newest


VERSIONS_FILE = Path(__file__).with_name("versions.toml")
PINNED = Versions(**tomllib.loads(VERSIONS_FILE.read_text(encoding="utf-8-sig")))


def build_stamp(package: Path, key: str) -> str | None:
    """The `version` or `commit_id` that vLLM's build wrote into its package folder."""
    stamp = package / "_version.py"
    text = stamp.read_text(encoding="utf-8") if stamp.is_file() else ""
    match = re.search(rf"\b(?:__)?{key}(?:__)? = ['\"](.+)['\"]", text)
    return match[1] if match else None


@dataclass(frozen=True)
class FoundVllm:
    """What `import vllm` would load."""

    version: str  # "dev" for an untagged build
    folder: Path
    shadows: bool  # the folder hides the vLLM that pip installed, or is no package at all


def find_vllm() -> FoundVllm | None:
    """Locate vLLM without importing it. VLLM_VERSION overrides the version it claims."""
    spec = find_spec("vllm")
    if spec is None or not spec.submodule_search_locations:
        return None
    folder = Path(next(iter(spec.submodule_search_locations))).resolve()
    installed = next(iter(metadata.distributions(name="vllm")), None)
    is_installed = installed is not None and (
        folder == Path(str(installed.locate_file("vllm"))).resolve()
        or folder.parent.as_uri()  # an editable install records its checkout
        == json.loads(installed.read_text("direct_url.json") or "{}").get("url")
    )
    version = os.environ.get("VLLM_VERSION", "").strip() or build_stamp(folder, "version")
    version = version or (installed.version if installed and is_installed else "dev")
    shadows = spec.origin is None or (installed is not None and not is_installed)
    return FoundVllm(version, folder, shadows)


def vllm_remedy(found: FoundVllm | None) -> str:
    """What to do about a vLLM that is missing, hidden or outside the window."""
    if found and found.shadows:
        return (
            f"The folder {found.folder} shadows the installed vLLM. "
            "Run from another directory (cd /), and keep its parent off PYTHONPATH."
        )
    if os.environ.get("VLLM_VERSION", "").strip() and found:
        return "That version comes from VLLM_VERSION. Correct it, or run: unset VLLM_VERSION"
    install = f'pip install "{PINNED.vllm_requirement}"'
    if found and "dev" in found.version:
        return (
            "If this is an untagged build of a supported release, run: "
            f"export VLLM_VERSION={PINNED.vllm_version}\nOtherwise run: {install}"
        )
    return (
        f"Run: {install}\n"
        f"On a card, build vLLM v{PINNED.vllm_version} with VLLM_TARGET_DEVICE=empty instead."
    )


class UnsupportedVllm(SystemExit):
    """Not an Exception: vLLM would log one from a plugin and go on to fail somewhere else."""


def require_supported_vllm() -> None:
    """Stop with one message unless the vLLM that Python finds is inside the window."""
    found = find_vllm()
    if found is None or not PINNED.supports(found.version):
        what = f"vLLM {found.version}" if found else "no vLLM"
        raise UnsupportedVllm(
            f"ascend_ref found {what}, but supports {PINNED.vllm_requirement}.\n"
            + vllm_remedy(found)
        )
