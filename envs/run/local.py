"""Runs an environment in this process, with no daemon."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path

import structlog

from ...inference.engine import Inference
from ...protocol.errors import Failure
from ...runtimes.manager import Sandboxes
from ...runtimes.owner import Owner
from ...runtimes.settings import RuntimeSettings
from ...runtimes.sweep import sweep
from ...system.folders import make_locked, remove_tree, taking_over
from ..load.loaded import LoadedEnv
from .runner import Runner

log = structlog.get_logger()

PREFIX = "rolloutd-run-"
SWEEP_SECONDS = 30


@asynccontextmanager
async def local_runner(
    loaded: LoadedEnv, inference: Inference, runtime: RuntimeSettings, *, debug: bool = False
) -> AsyncIterator[Runner]:
    """On exit it also closes `inference`."""
    async with (
        aclosing(inference),
        local_sandboxes(runtime) as (sandboxes, owner),
        Runner(loaded, inference, sandboxes, owner, debug=debug) as runner,
    ):
        yield runner


@asynccontextmanager
async def local_sandboxes(runtime: RuntimeSettings) -> AsyncIterator[tuple[Sandboxes, Owner]]:
    await _sweep_killed_runs()
    async with AsyncExitStack() as stack:
        name = os.urandom(6).hex()
        owner = Owner(f"local-{name}", "w0", Path(tempfile.gettempdir(), PREFIX + name))
        stack.callback(os.close, make_locked(owner.run_dir))
        stack.callback(remove_tree, owner.run_dir)
        owner.folder.mkdir()
        sandboxes = Sandboxes(runtime, owner)
        stack.push_async_callback(sandboxes.aclose)
        yield sandboxes, owner


async def _sweep_killed_runs() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError), taking_over(folder):
            try:
                await asyncio.wait_for(sweep(folder), SWEEP_SECONDS)
            except (Failure, TimeoutError) as error:
                log.warning("a killed run's sandboxes were not removed", folder=str(folder), cause=repr(error))
            else:
                remove_tree(folder)
