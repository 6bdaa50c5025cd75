"""The emulator changes its whole process, so tests marked `emulated` share a separate one."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from ascend_ref import emulator


def pytest_configure(config):
    config.addinivalue_line("markers", "emulated: runs in the process that started the emulator")


@pytest.fixture(scope="session")
def emulated_process():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=emulator.start) as process:
        yield process


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.get_closest_marker("emulated") is None:
        return None
    process = pyfuncitem._request.getfixturevalue("emulated_process")
    arguments = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    process.submit(pyfuncitem.obj, **arguments).result(timeout=300)
    return True
