# Exported from notebooks/devices/07_selfcheck.md; last synced as af3583035813.
"""`ascend-ref selfcheck`: does this device compute what the backend expects of it?"""

import argparse
import os
import sys

from ascend_ref.device.choice import VARIABLE, DeviceError, choose

QUIET = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DISABLE": "1",
}
LOCAL = {  # one process, that neither listens beyond this machine nor reports to anyone
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}


def main(argv: list[str]) -> int:
    """Print the report. The status is 0 if every row passed, 1 if any failed, 2 if none ran."""
    parser = argparse.ArgumentParser(
        "ascend-ref selfcheck",
        description=f"Check each operator and a tiny model on the device that {VARIABLE} chooses.",
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="rows with TEXT in their name")
    only = parser.parse_args(argv).only
    os.environ.update(QUIET | os.environ.copy() | LOCAL)
    try:
        if (choice := choose()).name is None:
            raise DeviceError(f"{choice.reason}. Set {VARIABLE} to host or emulator")
        from ascend_ref.device.current import current_device

        device = current_device()
        device.activate(0)
    except (RuntimeError, ImportError) as error:
        print(f"ascend-ref selfcheck: {error}\n`ascend-ref doctor` may say more.", file=sys.stderr)
        return 2

    from ascend_ref.selfcheck.report import print_report

    rows = print_report(device, only)
    if not rows:
        print(f"ascend-ref selfcheck: no row has {only!r} in its name", file=sys.stderr)
        return 2
    if choice.name == "emulator":
        print("The emulator's numbers are the host's: this tries torch_npu, but no real kernel.")
    return 0 if all(row.passed for row in rows) else 1
