"""Runs an environment in this process, with no daemon."""

import asyncio
import fcntl
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import structlog

from ...inference.engine import Inference
from ...protocol.errors import Failure
from ...runtimes.manager import Sandboxes
from ...runtimes.owner import Owner
from ...runtimes.settings import RuntimeSettings
from ...runtimes.sweep import sweep
from ...system.folders import remove_tree
from ..load.loading import LoadedEnv
from .runner import Runner

log = structlog.get_logger()

PREFIX = "rolloutd-local-"
SWEEP_SECONDS = 30


@asynccontextmanager
async def local_runner(
    loaded: LoadedEnv, inference: Inference, runtime: RuntimeSettings, *, debug: bool = False
) -> AsyncIterator[Runner]:
    """On exit it also closes `inference`."""
    await _sweep_killed_runs()
    async with AsyncExitStack() as stack:
        run_dir = stack.enter_context(_run_dir())
        owner = Owner(f"local-{os.urandom(6).hex()}", "w0", run_dir)
        owner.folder.mkdir()
        sandboxes = Sandboxes(runtime, owner)
        stack.push_async_callback(inference.aclose)
        stack.push_async_callback(sandboxes.aclose)
        yield await stack.enter_async_context(Runner(loaded, inference, sandboxes, owner, debug=debug))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises OSError while the folder's run lives, and for what is not a folder of this user's."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(fd).st_uid != os.getuid():
            raise PermissionError(folder)
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(fd)


@contextmanager
def _run_dir() -> Iterator[Path]:
    # Made under another name, so that no other run sees it before it is locked.
    unborn = Path(tempfile.mkdtemp(prefix=f".{PREFIX}"))
    with _locked(unborn):
        folder = unborn.rename(unborn.with_name(unborn.name.removeprefix(".")))
        try:
            folder.chmod(0o711)  # A sandbox may run as another user.
            yield folder
        finally:
            remove_tree(folder)


async def _sweep_killed_runs() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError), _locked(folder):
            try:
                await asyncio.wait_for(sweep(folder), SWEEP_SECONDS)
            except (Failure, TimeoutError) as error:
                log.warning("a killed run's sandboxes were not removed", folder=str(folder), cause=repr(error))
            else:
                remove_tree(folder)
