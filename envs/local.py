"""Runs an environment in this process, with no daemon."""

import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from ..inference.engine import Inference
from ..runtimes import Owner
from ..runtimes.manager import Sandboxes
from ..runtimes.settings import RuntimeSettings
from .loading import LoadedEnv
from .runner import Runner


@asynccontextmanager
async def local_runner(
    loaded: LoadedEnv, inference: Inference, runtime: RuntimeSettings, *, debug: bool = False
) -> AsyncIterator[Runner]:
    """On exit it also closes `inference`."""
    async with AsyncExitStack() as stack:
        run_dir = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rolloutd-", ignore_cleanup_errors=True)))
        run_dir.chmod(0o711)  # A sandbox may run as another user.
        owner = Owner(f"local-{os.urandom(6).hex()}", "w0", run_dir)
        owner.folder.mkdir()
        sandboxes = Sandboxes(runtime, owner)
        stack.push_async_callback(inference.aclose)
        stack.push_async_callback(sandboxes.aclose)
        yield await stack.enter_async_context(Runner(loaded, inference, sandboxes, owner, debug=debug))
