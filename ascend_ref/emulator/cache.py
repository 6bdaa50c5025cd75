# Exported from notebooks/devices/03_placeholder_cann.md; last synced as 33b19d2d35bb.
"""The emulator's files in the user's cache: folders that build once, and a private torch_npu."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zlib
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from ascend_ref.cache import own_folders
from ascend_ref.emulator.errors import EmulatorError
from ascend_ref.versions import PINNED

RELEASE = f"torch_npu-{PINNED.pta_version}-{sysconfig.get_config_var('SOABI')}"


def checksums(folder: Path) -> str:
    """Describe every file under `folder`, except the bytecode that Python rewrites at will."""
    files = (path for path in sorted(folder.rglob("*")) if "__pycache__" not in path.parts)
    sums = {str(f.relative_to(folder)): zlib.crc32(f.read_bytes()) for f in files if f.is_file()}
    return json.dumps(sums)


def seal_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.seal")


def is_whole(folder: Path) -> bool:
    return seal_of(folder).is_file() and seal_of(folder).read_bytes() == checksums(folder).encode()


def ensure(folder: Path, build: Callable[[Path], None]) -> Path:
    """Return `folder` as `build` made it, building it again if it is missing or damaged.

    The seal is written last, so an interrupted build looks like any other damage.
    """
    if is_whole(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f"{folder.name}.lock")):
        if not is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            seal_of(folder).write_bytes(checksums(folder).encode())
    return folder


def cached(name: str, build: Callable[[Path], None]) -> Path:
    for root in own_folders():
        if os.access(root, os.W_OK) or is_whole(root / RELEASE / name):
            return ensure(root / RELEASE / name, build)
    raise EmulatorError("The emulator has nowhere to write. Name a folder in XDG_CACHE_HOME.")


def installer() -> list[str]:
    """The install command of this environment's own tool, which knows the user's index."""
    settings = Path(sys.prefix, "pyvenv.cfg")
    made_by_uv = settings.is_file() and b"\nuv = " in settings.read_bytes()
    uv = os.environ.get("UV") or shutil.which("uv")  # `uv run` sets UV
    if made_by_uv and uv:
        return [uv, "pip", "install", "--python", sys.executable, "--compile-bytecode"]
    return [sys.executable, "-m", "pip", "install", "--no-user"]


def install_wheel(folder: Path) -> None:
    """Unpack the pinned torch_npu into `folder`, where `import torch` will not find it."""
    wanted = f"torch-npu=={PINNED.pta_version}"
    print(f"ascend_ref: fetching {wanted} for the emulator, once, into {folder}", file=sys.stderr)
    command = [*installer(), "--no-deps", "--only-binary", ":all:", "--target", str(folder), wanted]
    # Progress goes to standard error, since standard output may be the program's result.
    if subprocess.run(command, stdout=2, check=False).returncode:
        raise EmulatorError(
            f"The emulator could not fetch {wanted}; the installer's message is above. It needs "
            "Linux, and your package index on first use. After that it works offline."
        )
    shutil.rmtree(folder / "torch_npu" / "include")  # headers, which only slow the checksums
