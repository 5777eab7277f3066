"""Helpers for tests of the local runtimes."""

import shutil
import time
from contextlib import asynccontextmanager

import psutil

from rolloutd.runtimes import Owner, SandboxSpec
from rolloutd.runtimes.manager import Sandboxes
from rolloutd.runtimes.settings import RuntimeSettings
from tests.shared_data import unavailable


def need_bubblewrap():
    if not shutil.which("bwrap"):
        unavailable("bubblewrap is not installed")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE  # The host's init may reap late.
    except psutil.NoSuchProcess:
        return False


def outlast(processes, seconds=60):
    """Wait for the processes to end, and give those that did not."""
    deadline = time.monotonic() + seconds
    while (processes := list(filter(is_alive, processes))) and time.monotonic() < deadline:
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
