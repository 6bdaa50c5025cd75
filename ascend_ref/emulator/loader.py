# Exported from notebooks/devices/03_placeholder_cann.md; last synced as 067e227f6935.
"""Import the real torch_npu on top of the placeholder CANN libraries."""

import ctypes
import importlib
import io
import os
import sys
import zlib
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from unittest import mock

from ascend_ref.emulator import cache, cann
from ascend_ref.emulator.errors import EmulatorError
from ascend_ref.versions import PINNED


def refuse_real_cann() -> None:
    """A process can hold one CANN, and half of each would compute nonsense in silence."""
    try:
        ctypes.CDLL("libascendcl.so", mode=os.RTLD_NOLOAD)
    except OSError:
        return
    raise EmulatorError(
        "This process has already loaded a real CANN, which the emulator will not shadow. To "
        "emulate on a machine with a card, set TORCH_DEVICE_BACKEND_AUTOLOAD=0 and start the "
        "emulator before importing torch_npu."
    )


def forget_cuda_allocator_options(torch_folder: Path) -> None:
    """Spoil the names that a CUDA build has added to torch's set of allocator options.

    torch_npu registers some of the same names, and a duplicate aborts the process. A libstdc++
    `unordered_set` has its first node in its third word. A node is: next node, text, length.
    """
    path = torch_folder / "lib" / "libc10.so"
    symbol = "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev"
    keys, own_names = ctypes.CDLL(str(path))[symbol], path.read_bytes()
    keys.restype = ctypes.POINTER(ctypes.c_size_t)
    node = keys()[2]
    while node:
        node, text, length = (ctypes.c_size_t * 3).from_address(node)
        if ctypes.string_at(text, length) not in own_names:
            ctypes.memset(text, ord("-"), 1)


def load() -> ctypes.CDLL:
    """Import torch_npu, without touching the device, and return the placeholder library."""
    with mock.patch.dict(os.environ, TORCH_DEVICE_BACKEND_AUTOLOAD="0"):
        import torch  # an installed torch_npu must not come with it
    refuse_real_cann()
    if torch.__version__.split(".")[:2] != PINNED.torch_version.split(".")[:2]:
        raise EmulatorError(
            f"The emulator's torch_npu {PINNED.pta_version} is built for torch "
            f"{PINNED.torch_version}, but torch {torch.__version__} is installed. "
            f"Run: pip install vllm=={PINNED.vllm_version} torch=={PINNED.torch_version}"
        )

    wheel = cache.cached("wheel", cache.install_wheel)
    recipe = zlib.crc32(Path(cann.__file__).read_bytes() + PINNED.cann_version.encode())
    build = partial(cann.build_libraries, wheel / "torch_npu")
    folder = cache.cached(f"cann-{recipe:08x}", build)
    # Once a library is loaded, a request for its name finds it: no LD_LIBRARY_PATH is needed.
    libraries = [ctypes.CDLL(str(folder / f"lib{name}.so")) for name in cann.LIBRARIES]

    os.environ["TASK_QUEUE_ENABLE"] = "0"  # launch from the caller's thread
    os.environ["TORCH_NPU_FALLBACK_CPU_DISABLE"] = "1"  # raise, where a card would slow down
    for name in ("ASCEND_HOME_PATH", "ASCEND_OPP_PATH", "ASCEND_CUSTOM_OPP_PATH"):
        os.environ.pop(name, None)  # torch_npu would load real kernels from there
    if torch.version.cuda:
        forget_cuda_allocator_options(Path(torch.__file__).parent)
        # Beside a card torch has no CUDA. This one would look for a GPU on each `current_stream()`.
        torch.cuda.is_available = lambda: False
    with (
        # Left on the path, the wheel would break `import torch` in spawned processes.
        mock.patch.object(sys, "path", [str(wheel), *sys.path]),
        # torch_npu refuses to load beside a GPU, which the emulator will not use.
        mock.patch.object(torch._C, "_get_accelerator", lambda *_: torch.device("cpu")),
        redirect_stdout(io.StringIO()),  # it prints a warning that CANN's folder is not set
    ):
        importlib.import_module("torch_npu")
    return libraries[0]
