"""A sandbox, as an environment uses it. A runtime fills in the async methods that start with an underscore."""

import asyncio
import errno
import os
import posixpath
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from ..protocol.errors import Failure
from ..system.tasks import BackgroundTasks
from .errors import SandboxError, SandboxGone, SandboxUnsupported
from .spec import GIB, MIB

MAX_FILE = GIB
KILLED = 137
_HOST_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO)
_kills = BackgroundTasks(quiet=True)  # Each kill is a task of its own, so that a cancel cannot stop it halfway.

Argv = Sequence[str | os.PathLike[str]] | str
SandboxPath = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class RunResult:
    """How a command ended. As in a shell: 128 + N for signal N, 127 if not found, 126 if it could not be run."""

    exit_code: int  # 137 after a timeout
    stdout: str = ""  # UTF-8, with U+FFFD for other bytes
    stderr: str = ""
    timed_out: bool = False
    truncated: bool = False  # A stream passed `max_output`, and only its start is here.


@dataclass(frozen=True, slots=True)
class Command:
    """A checked command, as a runtime gets it."""

    argv: tuple[str, ...]
    env: Mapping[str, str]  # on top of the sandbox's own variables
    cwd: str  # absolute
    stdin: bytes  # followed by end of file
    max_output: int  # bytes kept of each stream


@dataclass(frozen=True, slots=True)
class HostAccess:
    """How a process in the sandbox reaches a server in the worker."""

    # loopback: the host's 127.0.0.1 is its own. socket: only by the Unix sockets in `sockets`.
    # tunnel: it is on another machine, and needs a public address from `Sandbox.tunnel`.
    route: Literal["loopback", "socket", "tunnel"]
    sockets: str | None = None  # where the folder of sockets given at open appears inside


class Process(ABC):
    """A command that runs on while the sandbox is used for other things. It ends with the sandbox at the latest."""

    @abstractmethod
    async def wait(self) -> RunResult:
        """Wait for the command itself, not for what it left in the background. Cancelling this ends only the wait."""

    @abstractmethod
    async def kill(self) -> None:
        """End the command and all of its descendants. `wait` then gives the output so far. Safe to repeat."""


class Sandbox(ABC):
    """Any method raises SandboxError if the sandbox broke, and SandboxGone once it is closed."""

    def __init__(self, name: str, workdir: str, host: HostAccess) -> None:
        self.name = name
        self.workdir = workdir  # absolute, as seen inside
        self.host = host
        self.max_output = MIB
        self.failure: Failure | None = None  # The first fault. It fails the rollout, even if a caller caught it.
        self._closed: str | None = None
        self._calls = 0
        self._last_call = time.monotonic()

    async def run(
        self,
        argv: Argv,
        *,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        cwd: SandboxPath | None = None,
        stdin: bytes | str = b"",
    ) -> RunResult:
        """Run a command to its end; a string goes to `sh -c`. A timeout or a cancel ends all of its descendants."""
        command = self._command(argv, env, cwd, stdin)
        with self._call():
            if any("\0" in word for word in command.argv):  # Models write these, and no program can be given one.
                return RunResult(126, stderr="a command cannot hold a NUL character\n")
            return await self._run(command, timeout)

    async def start(
        self,
        argv: Argv,
        *,
        env: Mapping[str, str] | None = None,
        cwd: SandboxPath | None = None,
        stdin: bytes | str = b"",
    ) -> Process:
        """Start a command and leave it running."""
        command = self._command(argv, env, cwd, stdin)
        if any("\0" in word for word in command.argv):
            raise ValueError("a command cannot hold a NUL character")
        with self._call():
            return _Watched(self, await self._start(command))

    async def read(self, path: SandboxPath) -> bytes:
        """A regular file's bytes. OSError (FileNotFoundError, ...) if it is missing, something else, or over 1 GiB."""
        path = self._absolute(path)
        with self._call(on_file=True):
            return await self._read(path)

    async def write(self, path: SandboxPath, data: bytes | str) -> None:
        """Write a regular file, and make its folders. OSError if the path cannot take it, or it is over 1 GiB."""
        path, data = self._absolute(path), _to_bytes(data)
        if len(data) > MAX_FILE:
            raise too_large(path)
        with self._call(on_file=True):
            await self._write(path, data)

    async def kill_all(self) -> None:
        """End every process that any command started, those in the background too. Files stay."""
        with self._call():
            await self._kill_all()

    async def checkpoint(self) -> str:
        """Save the disk, and give the id for `SandboxSpec(checkpoint=...)`. Only some runtimes can."""
        with self._call():
            return await self._checkpoint()

    async def tunnel(self, port: int) -> str:
        """For the route "tunnel": a public URL of the host's 127.0.0.1:port, which this sandbox is allowed to reach."""
        with self._call():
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
            await asyncio.shield(_kills.start(process.kill()))
            result = await process.wait()
            # News of its end can lag, by a busy event loop or a poll, and a command that finished has not timed out.
            return replace(result, timed_out=result.exit_code == KILLED)
        except asyncio.CancelledError:
            await asyncio.wait([_kills.start(process.kill())])  # So that no error replaces the cancel.
            raise

    async def _checkpoint(self) -> str:
        raise SandboxUnsupported("this runtime takes no checkpoints. Use --runtime prime")

    async def _tunnel(self, port: int) -> str:
        raise SandboxUnsupported(f"this runtime has no tunnels: it reaches the host by {self.host.route}")

    def mark_closed(self, reason: str) -> None:
        """For the manager: refuse all further calls."""
        self._closed = self._closed or reason

    def idle_seconds(self) -> float:
        """For the manager."""
        return 0.0 if self._calls else time.monotonic() - self._last_call

    @contextmanager
    def _call(self, *, on_file: bool = False) -> Iterator[None]:
        """Count a call as use, and sort what it raises into the model's doing and faults."""
        if self._closed:
            raise self._note(SandboxGone(f"sandbox {self.name} {self._closed}", retryable=False))
        self._calls += 1
        try:
            yield
        except (SandboxUnsupported, TypeError):  # The caller's to deal with: nothing broke.
            raise
        except Exception as error:
            if on_file and _is_about_a_file(error):
                raise
            failure = error if isinstance(error, Failure) else SandboxError(f"sandbox {self.name} broke: {error!r}")
            if not self._closed:  # Closing cuts off the calls that were left running.
                self._note(failure)
            if failure is error:
                raise
            raise failure from error
        finally:
            self._calls -= 1
            self._last_call = time.monotonic()

    def _note(self, failure: Failure) -> Failure:
        self.failure = self.failure or failure
        return failure

    def _absolute(self, path: SandboxPath) -> str:
        if "\0" in (path := os.fspath(path)):
            raise OSError(errno.EINVAL, "A path cannot hold a NUL character", path)
        return posixpath.join(self.workdir, _encodable(path))

    def _command(
        self, argv: Argv, env: Mapping[str, str] | None, cwd: SandboxPath | None, stdin: bytes | str
    ) -> Command:
        words = ("sh", "-c", argv) if isinstance(argv, str) else argv
        if not words:
            raise ValueError("the command is empty")
        for name, value in (env or {}).items():
            if not name or "=" in name or not isinstance(value, str) or "\0" in name + value:
                raise ValueError(f"variable {name!r} needs a name without '=' and a string value without NUL")
        return Command(
            argv=tuple(_encodable(os.fspath(word)) for word in words),
            env={_encodable(name): _encodable(value) for name, value in (env or {}).items()},
            cwd=self._absolute(cwd) if cwd else self.workdir,
            stdin=_to_bytes(stdin),
            max_output=self.max_output,
        )


class _Watched(Process):
    """Makes a call on a process count as a call on its sandbox."""

    def __init__(self, sandbox: Sandbox, process: Process) -> None:
        self._sandbox = sandbox
        self._process = process

    async def wait(self) -> RunResult:
        with self._sandbox._call():
            return await self._process.wait()

    async def kill(self) -> None:
        if not self._sandbox._closed:
            with self._sandbox._call():
                await asyncio.shield(_kills.start(self._process.kill()))


def too_large(path: str) -> OSError:
    return OSError(errno.EFBIG, "File is over the limit of 1 GiB", path)


def _is_about_a_file(error: Exception) -> bool:
    """Rewards score these as the model's doing, so a lost connection or a host's shortage must not pass for one."""
    return (
        isinstance(error, OSError)
        and not isinstance(error, ConnectionError | TimeoutError)
        and error.errno not in _HOST_SHORTAGES
    )


def _to_bytes(data: bytes | str) -> bytes:
    return data.encode(errors="replace") if isinstance(data, str) else data


def _encodable(text: str) -> str:
    """Model text holds lone surrogates, which no runtime can pass on."""
    return text if text.isascii() else text.encode(errors="replace").decode()
