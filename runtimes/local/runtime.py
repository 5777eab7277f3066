"""Starting and ending keepers."""

import asyncio
import functools
import os
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from ...protocol.wording import describe
from ...system.tasks import BackgroundTasks
from ..disks.runtime import PreparingRuntime
from ..errors import SandboxStartError
from ..owner import Owner
from ..sandbox import HostAccess, Sandbox
from . import wire
from .link import PATIENCE, KeeperLink, send_when_free
from .sandbox import LocalSandbox

# Imported as a package of its own, since rolloutd.runtimes would bring pydantic along.
_LAUNCH = "import sys; sys.path.append(sys.argv[1]); from local.launcher import main; main()"
MARKS = 1 << 32  # A sandbox's marks are among this many below its first.


class KeeperLauncher:
    def __init__(self) -> None:
        self.channel, theirs = wire.pair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-X", "utf8", "-c", _LAUNCH, Path(__file__).parent.parent],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                # LD_BIND_NOW: or each keeper would look up the same symbols again.
                env={"LD_BIND_NOW": "1", "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")},
                cwd="/",
                start_new_session=True,  # Ctrl-C starts a drain, which sandboxes must survive.
            )

    def close(self) -> None:
        self.channel.close()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def first_mark() -> int:
    hard = resource.getrlimit(resource.RLIMIT_RTTIME)[1]
    return (int.from_bytes(os.urandom(4)) // 2 + 2) * MARKS - MARKS // 2 if hard == resource.RLIM_INFINITY else hard


class LocalRuntime(PreparingRuntime):
    """Leaves no note: its processes end with the worker, and its files are in memory or in the worker's folder."""

    def __init__(self, name: str, options: Any, owner: Owner) -> None:
        super().__init__(name, options, owner)
        self._launcher: KeeperLauncher | None = None
        self._sandboxes: dict[str, LocalSandbox] = {}
        self._keepers: dict[str, int] = {}
        self._views: dict[str, set[str]] = {}  # the private views of each sandbox
        self._closings = BackgroundTasks()
        self._spares: list[socket.socket] = []  # to keepers that were forked ahead

    async def launch(
        self,
        name: str,
        plan: dict[str, Any],
        workdir: str,
        host: HostAccess,
        env: dict[str, str],
        fds: Sequence[int] = (),
    ) -> LocalSandbox:
        while self._spares and not _is_connected(self._spares[0]):
            self._spares.pop(0).close()
        while len(self._spares) < 2:  # The one for the next sandbox is forked while this one is being made.
            await self._fork_keeper()
        link = KeeperLink(name, self._spares.pop(0))
        sandbox = self._sandboxes[name] = LocalSandbox(name, workdir, host, link, env)
        answer, _ = await link.call("enter", plan, fds=fds)
        if isinstance(answer, tuple):
            raise OSError(*answer)
        if isinstance(answer, str):
            raise SandboxStartError(f"the sandbox could not be made: {answer}")
        self._keepers[name] = answer
        if "bwrap" in plan and "private" not in plan:
            sandbox.open_view = functools.partial(self._view, name, plan, env)
        return sandbox

    @asynccontextmanager
    async def _view(
        self, of: str, plan: dict[str, Any], env: dict[str, str], paths: list[str]
    ) -> AsyncIterator[Sandbox]:
        viewed, name = self._sandboxes[of], f"{of}/{os.urandom(4).hex()}"
        _, spaces = await viewed.link.call("spaces")
        try:
            try:
                plan = plan | {"private": paths, "mark": first_mark()}
                view = await self.launch(name, plan, viewed.workdir, viewed.host, env, spaces)
            finally:
                for space in spaces:
                    os.close(space)
            if of not in self._sandboxes:
                raise viewed.link.gone()
            self._views.setdefault(of, set()).add(name)
            yield view
        finally:
            await asyncio.shield(self._closings.start(self.destroy(name)))

    async def destroy(self, name: str) -> None:
        for view in self._views.pop(name, ()):
            await self.destroy(view)
        keeper = self._keepers.pop(name, None)
        if sandbox := self._sandboxes.pop(name, None):
            sandbox.link.hang_up()
            try:
                async with asyncio.timeout(PATIENCE):
                    await sandbox.link.ended.wait()
            except TimeoutError:
                if keeper:
                    with suppress(ProcessLookupError):
                        os.kill(keeper, signal.SIGKILL)
            finally:
                sandbox.link.abandon()
                sandbox.close_pipes()

    async def aclose(self) -> None:
        await self._closings.wait()
        while self._spares:
            self._spares.pop().close()
        if launcher := self._launcher:
            self._launcher = None
            await asyncio.to_thread(launcher.close)

    async def _fork_keeper(self) -> None:
        ours, theirs = wire.pair()
        with theirs:
            try:
                await send_when_free(self._launcher_channel(), None, [theirs.fileno()])
            except BaseException:
                ours.close()
                raise
        self._spares.append(ours)

    def _launcher_channel(self) -> socket.socket:
        if self._launcher and self._launcher.process.poll() is not None:
            self._launcher.close()
            self._launcher = None
        if self._launcher is None:
            self._launcher = KeeperLauncher()
            self._launcher.channel.setblocking(False)
        return self._launcher.channel


def _is_connected(channel: socket.socket) -> bool:
    try:
        return bool(channel.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK))
    except BlockingIOError:
        return True


def try_plan(plan: dict[str, Any], argv: tuple[str, ...], env: dict[str, str]) -> str | None:
    """Make a sandbox and run a command in it, with no event loop. Returns what went wrong."""
    launcher = KeeperLauncher()
    ours, theirs = wire.pair()
    try:
        with ours, open(os.memfd_create("output"), "rb") as output:
            with theirs:
                wire.send(launcher.channel, None, [theirs.fileno()])
            ours.settimeout(PATIENCE)
            wire.send(ours, (0, "enter", (plan,)))
            if isinstance(answer := wire.receive(ours)[0][1], str):
                return answer
            wire.send(ours, (1, "run", (argv, env, "/")), [output.fileno()] * 3)
            if code := wire.receive(ours)[0][1]:
                said = os.pread(output.fileno(), 2000, 0).decode(errors="replace").strip()
                return f"{argv[0]} ended with status {code} inside: {said}"
            return None
    except (EOFError, OSError) as error:
        return f"its keeper process ended or did not answer: {describe(error)}"
    finally:
        launcher.close()
