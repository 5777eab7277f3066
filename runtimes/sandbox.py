"""A sandbox, as an environment uses it. A runtime fills in the async methods that start with an underscore."""

import asyncio
import errno
import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ..protocol.errors import Failure
from . import folders
from .calls import CallTracker, TrackedProcess, TrackedStream, kills
from .command import Argv, Command, CommandDefaults, SandboxPath, absolute, to_bytes
from .errors import SandboxError, SandboxUnsupported
from .process import Process, RunResult, StreamedProcess
from .relayed import RelayedProcess
from .spec import GIB, MIB
from .users import ROOT, Account, Accounts, UnknownUser
from .watching import Watch, unwatched, watched

MAX_FILE = GIB
KILLED = 137


@dataclass(frozen=True, slots=True)
class HostAccess:
    """How a process in the sandbox reaches a server in the worker."""

    # loopback: the host's 127.0.0.1 is its own. socket: only by the Unix sockets in `sockets`.
    # tunnel: it is on another machine, and needs a public address from `Sandbox.tunnel`.
    route: Literal["loopback", "socket", "tunnel"]
    sockets: str | None = None  # where the folder of sockets given at open appears inside


class Sandbox(ABC):
    """Any method raises SandboxError if the sandbox broke, and SandboxGone once it is closed."""

    def __init__(self, name: str, workdir: str, host: HostAccess) -> None:
        self.name = name
        self.workdir = workdir  # absolute, as seen inside
        self.watch: Watch = unwatched
        self.host = host
        self.max_output = MIB
        self.command_defaults = CommandDefaults()
        self._tracker = CallTracker(name)

    @property
    def failure(self) -> Failure | None:
        """The first fault. It fails the rollout, even if a caller caught it."""
        return self._tracker.failure

    @failure.setter
    def failure(self, failure: Failure | None) -> None:
        self._tracker.failure = failure

    @watched
    async def run(
        self,
        argv: Argv,
        *,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        cwd: SandboxPath | None = None,
        stdin: bytes | str = b"",
        user: str | int | None = None,
    ) -> RunResult:
        """Run a command to its end; a string goes to `sh -c`. A timeout or a cancel ends all of its descendants."""
        command = self._command(argv, env, cwd, stdin)
        with self._tracker.call():
            if any("\0" in word for word in command.argv):  # Models write these, and no program can be given one.
                return RunResult(126, stderr="a command cannot hold a NUL character\n")
            try:
                command = await self._as_user(command, user, env)
            except UnknownUser as error:  # The model may have removed the user.
                return RunResult(126, stderr=f"{error}\n")
            return await self._run(command, timeout)

    async def start(
        self,
        argv: Argv,
        *,
        env: Mapping[str, str] | None = None,
        cwd: SandboxPath | None = None,
        stdin: bytes | str = b"",
        user: str | int | None = None,
    ) -> Process:
        """Start a command and leave it running."""
        command = await self._command_to_start(argv, env, cwd, stdin, user)
        with self._tracker.call():
            return TrackedProcess(self._tracker, await self._start(command))

    async def stream(
        self,
        argv: Argv,
        *,
        env: Mapping[str, str] | None = None,
        cwd: SandboxPath | None = None,
        user: str | int | None = None,
    ) -> StreamedProcess:
        """Start a command whose input is sent, and whose output is received, while it runs."""
        command = await self._command_to_start(argv, env, cwd, b"", user)
        with self._tracker.call():
            return TrackedStream(self._tracker, await self._start_streamed(command))

    @watched
    async def read(self, path: SandboxPath) -> bytes:
        """A regular file's bytes. OSError (FileNotFoundError, ...) if it is missing, something else, or over 1 GiB."""
        path = absolute(self.workdir, path)
        with self._tracker.call(on_file=True):
            return await self._read(path)

    @watched
    async def write(self, path: SandboxPath, data: bytes | str) -> None:
        """Write a regular file, and make its folders. OSError if the path cannot take it, or it is over 1 GiB."""
        path, data = absolute(self.workdir, path), to_bytes(data)
        if len(data) > MAX_FILE:
            raise too_large(path)
        with self._tracker.call(on_file=True):
            await self._write(path, data)

    @watched
    async def upload(
        self, source: str | os.PathLike[str], target: SandboxPath, *, user: str | int | None = None
    ) -> None:
        """Copy a folder's contents, or a file, from the host to `target`. OSError if the sandbox cannot take them."""
        target = absolute(self.workdir, target)
        archives = folders.pack(Path(source), posixpath.basename(target))
        folder = target if Path(source).is_dir() else posixpath.dirname(target)
        while True:
            with self._tracker.call():  # A fault in the host's files is not the model's doing.
                try:
                    archive = await asyncio.to_thread(next, archives, None)
                except OSError as error:
                    cause = f"upload cannot read the host's {error.filename or source}: {error.strerror}"
                    raise SandboxError(f"{cause}. Check the path.", retryable=False) from None
            if archive is None:
                return
            done = await self.run([*folders.UNPACK, folder], cwd="/", stdin=archive, user=user, timeout=folders.TIMEOUT)
            folders.check(done, target)

    @watched
    async def download(
        self, source: SandboxPath, target: str | os.PathLike[str], *, user: str | int | None = None
    ) -> None:
        """Copy a folder's contents, or a file, to `target` on the host. OSError if it is missing, or over 1 GiB."""
        source = absolute(self.workdir, source)
        process = await self.stream([*folders.PACK, source], cwd="/", user=user)
        try:
            archive = await folders.collect(process, source, MAX_FILE)
        finally:
            await process.kill()
        with self._tracker.call():
            fault = await folders.in_thread(folders.unpack, archive, Path(target), MAX_FILE)
        if fault:
            raise OSError(errno.EINVAL, fault, source)

    @asynccontextmanager
    async def private(self, *paths: SandboxPath) -> AsyncIterator["Sandbox"]:
        """A view of this sandbox with the same files and network, but with these folders, empty, to itself.

        The sandbox's processes cannot see, signal or trace the view's. The folders and the view's processes end with
        the block. OSError if the sandbox's files are in the way. Only some runtimes can make a view.
        """
        private = sorted({"/" + posixpath.normpath(absolute(self.workdir, path)).lstrip("/") for path in paths})
        if "/" in private:
            raise ValueError("the root folder cannot be private. Open another sandbox")
        async with AsyncExitStack() as stack:
            with self._tracker.call(on_file=True):
                view = await stack.enter_async_context(self._open_private(private))
            view._tracker.parent, view.max_output = self._tracker, self.max_output
            view.workdir, view.command_defaults = self.workdir, self.command_defaults
            stack.callback(view.mark_closed, "is closed")
            yield view

    async def kill_all(self) -> None:
        """End every process that any command started, those in the background too. Files stay."""
        with self._tracker.call():
            await self._kill_all()

    async def checkpoint(self) -> str:
        """Save the disk, and give the id for `SandboxSpec(checkpoint=...)`. Only some runtimes can."""
        with self._tracker.call():
            return await self._checkpoint()

    async def tunnel(self, port: int) -> str:
        """For the route "tunnel": a public URL of the host's 127.0.0.1:port, which this sandbox is allowed to reach."""
        with self._tracker.call():
            return await self._tunnel(port)

    @abstractmethod
    async def _start(self, command: Command) -> Process:
        """If this is cancelled, the command must not be left running."""

    @abstractmethod
    async def _read(self, path: str) -> bytes: ...

    @abstractmethod
    async def _write(self, path: str, data: bytes) -> None: ...

    @abstractmethod
    async def _kill_all(self) -> None: ...

    async def _run(self, command: Command, timeout: float | None) -> RunResult:
        process = await self._start(command)
        try:
            async with asyncio.timeout(timeout):
                return await process.wait()
        except TimeoutError:
            await asyncio.shield(kills.start(process.kill()))
            result = await process.wait()
            # News of its end can lag, by a busy event loop or a poll, and a command that finished has not timed out.
            return replace(result, timed_out=result.exit_code == KILLED)
        except asyncio.CancelledError:
            await asyncio.wait([kills.start(process.kill())])  # So that no error replaces the cancel.
            raise

    async def _start_streamed(self, command: Command) -> StreamedProcess:
        """By default, input and output go through files in the sandbox, which further commands write and read."""

        def script(text: str, *words: str, stdin: bytes = b"") -> Command:
            argv = ("sh", "-c", text, "sh", *words)
            return replace(command, argv=argv, cwd="/", stdin=stdin, max_output=RelayedProcess.MAX_REPLY)

        return await RelayedProcess.start(
            lambda prefix: self._start(replace(command, argv=(*prefix, *command.argv))),
            lambda text, folder, stdin: self._run(script(text, folder, stdin=stdin), None),
        )

    def _open_private(self, paths: list[str]) -> AbstractAsyncContextManager["Sandbox"]:
        raise SandboxUnsupported("this runtime has no private views. Use --runtime bubblewrap or container")

    async def _checkpoint(self) -> str:
        raise SandboxUnsupported("this runtime takes no checkpoints. Use --runtime prime")

    async def _tunnel(self, port: int) -> str:
        raise SandboxUnsupported(f"this runtime has no tunnels: it reaches the host by {self.host.route}")

    def mark_closed(self, reason: str) -> None:
        """For the manager: refuse all further calls."""
        self._tracker.closed = self._tracker.closed or reason

    def idle_seconds(self) -> float:
        """For the manager."""
        return self._tracker.idle_seconds()

    async def find_user(self, user: str | int) -> Account:
        """For the manager. Raises UnknownUser."""
        defaults = self.command_defaults
        if str(user) in ("root", "0"):
            return ROOT
        if defaults.accounts is None or not defaults.accounts.has(str(user)):
            texts = []
            for path in ("/etc/passwd", "/etc/group"):
                try:
                    texts.append((await self.read(path))[:MIB].decode(errors="replace"))
                except OSError:
                    texts.append("")
            defaults.accounts = Accounts(*texts)
        return defaults.accounts.find(str(user))

    async def _command_to_start(
        self,
        argv: Argv,
        env: Mapping[str, str] | None,
        cwd: SandboxPath | None,
        stdin: bytes | str,
        user: str | int | None,
    ) -> Command:
        command = self._command(argv, env, cwd, stdin)
        if any("\0" in word for word in command.argv):
            raise ValueError("a command cannot hold a NUL character")
        return await self._as_user(command, user, env)

    async def _as_user(self, command: Command, user: str | int | None, env: Mapping[str, str] | None) -> Command:
        if user is None:
            return command
        return self.command_defaults.as_user(command, str(user), await self.find_user(user), env)

    def _command(
        self, argv: Argv, env: Mapping[str, str] | None, cwd: SandboxPath | None, stdin: bytes | str
    ) -> Command:
        folder = absolute(self.workdir, cwd) if cwd else self.workdir
        return self.command_defaults.command(argv, env, folder, stdin, self.max_output)


def too_large(path: str) -> OSError:
    return OSError(errno.EFBIG, "File is over the limit of 1 GiB", path)
