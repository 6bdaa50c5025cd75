"""The emulator changes its whole process, so tests that use `emulator_process` run in that one."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from ascend_ref import emulator


@pytest.fixture(scope="session")
def emulator_process():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=emulator.start) as process:
        yield process


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if (process := pyfuncitem.funcargs.get("emulator_process")) is None:
        return None
    arguments = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    process.submit(pyfuncitem.obj, **arguments).result(timeout=300)
    return True
