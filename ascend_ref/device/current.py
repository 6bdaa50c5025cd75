# Exported from notebooks/devices/01_devices.md; last synced as 001fdd14ee85.
"""The one device of this process."""

from functools import cache

from ascend_ref.device.base import Device
from ascend_ref.device.choice import choose


@cache
def current_device() -> Device:
    choice = choose()
    label = f"the {choice.name} device ({choice.reason})"
    if choice.name == "emulator":
        from ascend_ref import emulator

        emulator.start()
        from ascend_ref.device.npu import NpuDevice

        return NpuDevice(label, rehearsal=lambda: emulator.computing(False))
    if choice.name == "npu":
        from ascend_ref.device.npu import NpuDevice

        return NpuDevice(label)
    from ascend_ref.device.host import HostDevice

    return HostDevice(label)
