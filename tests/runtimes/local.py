"""Helpers for tests of the local runtimes."""

import shutil
from contextlib import asynccontextmanager

from rolloutd.runtimes import Owner, SandboxSpec
from rolloutd.runtimes.manager import Sandboxes
from rolloutd.runtimes.settings import RuntimeSettings
from tests.shared_data import unavailable


def need_bubblewrap():
    if not shutil.which("bwrap"):
        unavailable("bubblewrap is not installed")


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
