# Exported from notebooks/upkeep/02_doctor.md; last synced as 8bd6cf825d72.
"""`ascend-ref doctor`: what is installed, what would run, and the command that fixes the rest."""

import argparse
import os
import re
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ascend_ref.device.choice import DeviceError, choose
from ascend_ref.versions import PINNED, find_vllm, minor_of, vllm_remedy

ASCEND = Path("/usr/local/Ascend")
WINDOW = PINNED.vllm_requirement


@dataclass(frozen=True)
class Check:
    subject: str
    finding: str
    remedy: str = ""  # only a problem has one


def installed(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)


def check_vllm() -> Iterator[Check]:
    sys.path.insert(0, "")  # search as `python` does from this directory
    found = find_vllm()
    del sys.path[0]
    is_fine = found and not found.shadows and PINNED.supports(found.version)
    finding = f"{found.version if found else 'not installed'} (supported: {WINDOW})"
    yield Check("vLLM", finding, "" if is_fine else vllm_remedy(found))
    nearby = Path.cwd() / "vllm"
    if found and nearby.is_dir() and not found.folder.is_relative_to(nearby):
        yield Check("vllm/", f"{nearby} is unused, but would shadow an editable install of vLLM")


def check_plugins() -> Iterator[Check]:
    plugins = metadata.entry_points(group="vllm.platform_plugins")
    allowed = os.environ.get("VLLM_PLUGINS")
    active = [plugin for plugin in plugins if allowed is None or plugin.name in allowed.split(",")]
    remedy = ""
    if "ascend_ref" not in plugins.names:
        remedy = "vLLM cannot see ascend_ref. In its checkout, run: pip install ."
    elif all(plugin.name != "ascend_ref" for plugin in active):
        remedy = "VLLM_PLUGINS leaves ascend_ref out. Run: unset VLLM_PLUGINS"
    elif os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
        remedy = "vLLM is told to ignore platform plugins. Run: unset VLLM_TARGET_DEVICE"
    elif others := [p.dist.name for p in active if p.name != "ascend_ref" and p.dist]:
        remedy = f"vLLM takes one platform plugin only. Run: pip uninstall {' '.join(others)}"
    yield Check("plugins", ", ".join(sorted(plugin.name for plugin in active)) or "none", remedy)


def version_in(files: list[Path]) -> str | None:
    """The `version=` line of the first of Huawei's .info files to have one."""
    texts = (file.read_text(errors="replace") for file in files if os.access(file, os.R_OK))
    matches = (re.search(r"^version=\"?([\w.]+)", text, re.M | re.I) for text in texts)
    return next((match[1] for match in matches if match), None)


def needs_cuda(name: str) -> bool:
    return any(need.startswith(("nvidia", "cuda")) for need in metadata.requires(name) or ())


def check_toolchain(needs_card: bool, ascend: Path = ASCEND) -> Iterator[Check]:
    """torch, its adapter, the driver and CANN. Without a card, only torch has to be there."""
    torch, adapter, home = installed("torch"), installed("torch_npu"), os.getenv("ASCEND_HOME_PATH")
    cpu_torch = f"pip install torch=={PINNED.torch_version}+cpu (from PyTorch's CPU index)"
    remedy = ""
    if torch is None:
        remedy = f"Run: {cpu_torch if needs_card else f'pip install torch=={PINNED.torch_version}'}"
    elif needs_card and "+cpu" not in torch and needs_cuda("torch"):
        remedy = f"torch_npu does not load beside a CUDA build of torch. Run: {cpu_torch}"
    yield Check("torch", f"{torch or 'not installed'} (tested: {PINNED.torch_version})", remedy)

    remedy = ""
    if (needs_card and not adapter) or (adapter and torch and minor_of(adapter) != minor_of(torch)):
        pair = f"torch=={PINNED.torch_version} torch-npu=={PINNED.pta_version}"
        remedy = f"A card needs the torch_npu that was built for its torch. Run: pip install {pair}"
    elif adapter and not (needs_card or home or os.getenv("TORCH_DEVICE_BACKEND_AUTOLOAD") == "0"):
        remedy = "Without CANN it stops torch from importing. Run: pip uninstall torch-npu"
    yield Check("PTA", f"{adapter or 'not installed'} (for a card: {PINNED.pta_version})", remedy)

    driver = version_in([ascend / "driver/version.info"])
    remedy = f"Install Huawei's driver; for a container, add: -v {ascend}/driver:{ascend}/driver"
    yield Check("driver", driver or "not found", remedy if needs_card and not driver else "")

    cann = version_in(sorted(Path(home).glob("*/ascend_*_install.info"))) if home else None
    script = next(iter(sorted(ascend.glob("*/set_env.sh"))), ascend / "cann/set_env.sh")
    remedy = f"Install CANN {PINNED.cann_version} if need be, then run: source {script}"
    is_fine = not needs_card or (cann and minor_of(cann) == minor_of(PINNED.cann_version))
    finding = f"{cann or 'not found'} (for a card: {PINNED.cann_version})"
    yield Check("CANN", finding, "" if is_fine else remedy)


def check_import() -> Check:
    """The right versions can still be broken. A child process finds out, so that we survive."""
    child = subprocess.run([sys.executable, "-P", "-c", "import torch, vllm"], capture_output=True)
    if child.returncode == 0:
        return Check("import", "torch and vllm load")
    error = child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "Python crashed"
    repair = f'pip install --force-reinstall "{WINDOW}"'
    return Check("import", error, f"Fix any problem above. If this one remains, run: {repair}")


def checks() -> Iterator[Check]:
    yield from check_vllm()
    try:
        choice = choose()
        needs_card = choice.name == "npu"
        yield Check("device", f"{choice.name or 'left to vLLM'}: {choice.reason}")
    except DeviceError as error:
        needs_card = any(Path("/dev").glob("davinci[0-9]*"))
        yield Check("device", "none can be chosen", str(error))
    yield from check_toolchain(needs_card)
    yield from check_plugins()
    yield check_import()


def show(check: Check) -> None:
    print(f"{'FIX' if check.remedy else 'ok':<4}{check.subject:<9}{check.finding}", flush=True)
    if check.remedy:
        print(textwrap.indent(check.remedy, " " * 13))


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(prog="ascend-ref doctor", description=__doc__).parse_args(argv)
    problems = 0
    for check in checks():
        show(check)
        problems += bool(check.remedy)
    return 1 if problems else 0
