# Exported from notebooks/devices/01_devices.md; last synced as 1b5c6456fff7.
"""Decide between a card, the host and the emulator, without importing torch or vLLM."""

import os
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

VARIABLE = "ASCEND_REF_DEVICE"
OTHER_ACCELERATORS = ("nvidia[0-9]*", "kfd", "accel[0-9]*")  # NVIDIA, AMD and TPU device files


class DeviceError(RuntimeError):
    """The requested device cannot be used. The message says what to do."""


@dataclass(frozen=True)
class Choice:
    name: str | None  # None leaves the machine to another vLLM platform
    reason: str


def choose(devices: Path = Path("/dev")) -> Choice:
    wanted = os.environ.get(VARIABLE, "").strip().lower() or "auto"
    if wanted in ("host", "emulator"):
        return Choice(wanted, f"{VARIABLE}={wanted}")
    if wanted not in ("auto", "npu"):
        raise DeviceError(f"{VARIABLE}={wanted} is not one of auto, npu, host and emulator")

    cards = sorted(devices.glob("davinci[0-9]*"))
    if cards or wanted == "npu":
        if remedy := card_problem(cards):
            raise DeviceError(f"{remedy}. To run without a card, set {VARIABLE}=host")
        return Choice("npu", f"found {cards[0]}")
    for pattern in OTHER_ACCELERATORS:
        if other := next(devices.glob(pattern), None):
            return Choice(None, f"no Ascend card, and vLLM can use {other}")
    others = entry_points(group="vllm.platform_plugins").names - {"ascend_ref"}
    if "VLLM_PLUGINS" in os.environ:  # vLLM then loads only those that it lists
        others &= set(os.environ["VLLM_PLUGINS"].split(","))
    if others:
        return Choice(None, f"no Ascend card, and the plugin {min(others)} is installed")
    return Choice("host", "no Ascend card was found")


def card_problem(cards: list[Path]) -> str | None:
    """What stands between this process and a card, with its remedy."""
    if not cards:
        return "No /dev/davinci* device exists. In a container, pass the cards in with --device"
    if not any(os.access(card, os.R_OK | os.W_OK) for card in cards):
        return f"This user may not open {cards[0]}. Join the group that owns it"
    if find_spec("torch_npu") is None:
        return 'A card is present but torch_npu is not. Run: pip install ".[npu]"'
    if "ASCEND_HOME_PATH" not in os.environ:
        return "A card is present but CANN is not set up. Source CANN's set_env.sh"
    return None
