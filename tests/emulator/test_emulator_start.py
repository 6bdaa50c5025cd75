"""Starting the emulator: its cache, forks and spawns, and a real CANN."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ascend_ref.emulator import EmulatorError, cache, cann


def python(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_a_started_process_can_fork_and_exits_cleanly():
    done = python(
        """
import multiprocessing, sys, torch
from ascend_ref import emulator
path = list(sys.path)
emulator.start()
emulator.start()
import torch_npu
torch.manual_seed(0)
assert torch.npu.is_available() and not torch.npu.is_initialized()
assert sys.path == path  # a spawned process inherits it, and its torch would load torch_npu
child = multiprocessing.get_context("fork").Process(
    target=lambda: print((torch.ones(2, device="npu") + 1).tolist(), flush=True)
)
child.start()
child.join()
sys.exit(child.exitcode)
""",
        PYTORCH_NPU_ALLOC_CONF="expandable_segments:True",
    )  # as many Ascend users have it
    assert (done.returncode, done.stdout) == (0, "[2.0, 2.0]\n"), done.stderr


def test_a_loaded_cann_is_not_shadowed(tmp_path):
    library = tmp_path / "libascendcl.so"
    command = ["cc", "-shared", "-Wl,-soname,libascendcl.so", "-o", library, "-xc", os.devnull]
    subprocess.run(command, check=True)
    done = python(
        f"import ctypes; ctypes.CDLL({str(library)!r})\n"
        "from ascend_ref import emulator; emulator.start()"
    )
    assert "already loaded a real CANN" in done.stderr


class Builder:
    builds = 0

    def __call__(self, folder):
        self.builds += 1
        time.sleep(0.05)
        (folder / "library").write_bytes(b"whole")


def test_users_who_start_together_build_once(tmp_path):
    build = Builder()

    def use(_):
        return (cache.ensure(tmp_path / "new" / "folder", build) / "library").read_bytes()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(use, range(4))) == [b"whole"] * 4
    assert build.builds == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("folder/library", None),
        ("folder/library", b"wh"),
        ("folder/library", b"whale"),
        ("folder.seal", None),
        ("folder.seal", b"\xff"),
    ],
)
def test_a_damaged_cache_is_rebuilt(tmp_path, name, content):
    build = Builder()
    cache.ensure(tmp_path / "folder", build)
    (tmp_path / name).unlink()
    if content:
        (tmp_path / name).write_bytes(content)
    assert (cache.ensure(tmp_path / "folder", build) / "library").read_bytes() == b"whole"
    assert build.builds == 2


def test_only_a_folder_of_ones_own_is_used(tmp_path, monkeypatch):
    home, spare, build = tmp_path / "home", tmp_path / f"ascend_ref-{os.getuid()}", Builder()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    (home / "ascend_ref").mkdir(parents=True)
    (home / "ascend_ref").chmod(0o777)
    assert home in cache.cached("baked", build).parents
    assert (home / "ascend_ref").stat().st_mode & 0o777 == 0o700

    with monkeypatch.context() as read_only:  # permissions would not stop a test run by root
        read_only.setattr(os, "access", lambda path, _: home not in path.parents)
        (lock := next(home.rglob("*.seal")).with_suffix(".lock")).unlink(missing_ok=True)
        assert home in cache.cached("baked", build).parents
        assert build.builds == 1 and not lock.exists()
        assert spare in cache.cached("new", build).parents
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert spare in cache.cached("baked", build).parents

    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    monkeypatch.setattr(os, "getuid", lambda: home.stat().st_uid + 1)  # another user
    with pytest.raises(EmulatorError, match="nowhere to write"):
        cache.cached("baked", build)


def test_no_index_and_no_compiler_are_explained(tmp_path, monkeypatch):
    for tool in ("PIP", "UV"):
        monkeypatch.setenv(f"{tool}_FIND_LINKS", str(tmp_path))
    monkeypatch.setattr(cache, "installer", lambda real=cache.installer: [*real(), "--no-index"])
    with pytest.raises(EmulatorError, match="could not fetch torch-npu"):
        cache.install_wheel(tmp_path)
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    with pytest.raises(EmulatorError, match="C compiler"):
        cann.build_libraries(tmp_path, tmp_path)
