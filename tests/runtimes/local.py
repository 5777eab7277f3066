"""Helpers for tests of the local runtimes."""

import functools
import time
from contextlib import asynccontextmanager

import pytest

from rolloutd.protocol.errors import SetupError
from rolloutd.runtimes import Owner, SandboxSpec
from rolloutd.runtimes.manager import Sandboxes, check_spec
from rolloutd.runtimes.settings import RuntimeSettings
from tests.daemon import alive
from tests.shared_data import unavailable


@functools.cache
def _bubblewrap_fault():
    try:
        check_spec(RuntimeSettings(runtime="bubblewrap"), SandboxSpec())
    except SetupError as error:
        return str(error)
    return None


def need_bubblewrap():
    """It may be missing, or installed where namespaces are forbidden."""
    if fault := _bubblewrap_fault():
        unavailable(fault)


@pytest.fixture(params=["bubblewrap", "subprocess"])
def runtime(request):
    if request.param == "bubblewrap":
        need_bubblewrap()
    return request.param


def outlast(processes, seconds=60):
    """Wait for the processes to end, and give those that did not."""
    deadline = time.monotonic() + seconds
    while (processes := list(filter(alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.01)
    return processes


@asynccontextmanager
async def manager(folder, runtime="bubblewrap", **options):
    if runtime == "bubblewrap":
        need_bubblewrap()
    sandboxes = Sandboxes(RuntimeSettings(runtime=runtime, options={runtime: options}), Owner("d1", "w1", folder))
    try:
        yield sandboxes
    finally:
        await sandboxes.aclose()


@asynccontextmanager
async def sandbox(folder, runtime="bubblewrap", **spec):
    async with manager(folder, runtime) as sandboxes, sandboxes.open(SandboxSpec(**spec)) as box:
        yield box
