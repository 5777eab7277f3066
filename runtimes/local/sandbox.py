"""A sandbox on this machine, as the worker sees it."""

import asyncio
import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, ExitStack
from typing import TypeVar

from ..errors import SandboxError
from ..process import StreamedProcess
from ..sandbox import MAX_FILE, Command, HostAccess, Process, RunResult, Sandbox, too_large
from ..users import Account
from .link import KeeperLink, Reply
from .pipes import InputPipe, OutputPipe, Pipe, StreamedInput, StreamedOutput

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
_INLINE = 256 * 1024  # Larger files are copied in a thread.


class LocalProcess(Process):
    def __init__(self, link: KeeperLink, request: int, exited: Reply, stdout: OutputPipe, stderr: OutputPipe) -> None:
        self._link = link
        self._request = request
        self._streams = stdout, stderr
        self._result: RunResult | str | None = None  # A string is a fault of the host.
        self._done = asyncio.Event()
        exited.add_done_callback(self._on_exit)

    async def wait(self) -> RunResult:
        await self._done.wait()
        if self._result is None:
            raise self._link.gone()
        if isinstance(self._result, str):
            raise SandboxError(self._result)
        return self._result

    async def kill(self) -> None:
        await self._link.call("kill", self._request)

    def _on_exit(self, exited: Reply) -> None:
        if (answer := exited.result()) and isinstance(answer[0], str):
            self._result = answer[0]
        elif answer:
            stdout, stderr = self._streams
            texts = stdout.take(), stderr.take()
            self._result = RunResult(answer[0], *texts, truncated=stdout.truncated or stderr.truncated)
        self._done.set()


class LocalStream(LocalProcess, StreamedProcess):
    def __init__(
        self, link: KeeperLink, request: int, exited: Reply, stdin: StreamedInput, out: StreamedOutput, err: OutputPipe
    ) -> None:
        super().__init__(link, request, exited, out, err)
        self._stdin, self._stdout = stdin, out

    async def send(self, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        await self._stdin.send(data)

    async def end_input(self) -> None:
        self._stdin.close()

    async def receive(self) -> bytes:
        if not (chunk := await self._stdout.receive()):
            await self.wait()  # Raises if the sandbox ended it.
        return chunk

    def _on_exit(self, exited: Reply) -> None:
        super()._on_exit(exited)
        self._stdin.close()
        self._stdout.end()


class LocalSandbox(Sandbox):
    def __init__(self, name: str, workdir: str, host: HostAccess, link: KeeperLink, env: dict[str, str]) -> None:
        super().__init__(name, workdir, host)
        self.link = link
        self._env = env
        self._pipes: list[Pipe] = []
        self.open_view: Callable[[list[str]], AbstractAsyncContextManager[Sandbox]] = super()._open_private

    def close_pipes(self) -> None:
        for pipe in self._pipes:
            pipe.close()

    def _open_private(self, paths: list[str]) -> AbstractAsyncContextManager[Sandbox]:
        return self.open_view(paths)

    async def _start(self, command: Command) -> Process:
        request, exited, _, stdout, stderr = await self._spawn(
            command, lambda: InputPipe(command.stdin), lambda: OutputPipe(command.max_output)
        )
        return LocalProcess(self.link, request, exited, stdout, stderr)

    async def _start_streamed(self, command: Command) -> StreamedProcess:
        return LocalStream(self.link, *await self._spawn(command, StreamedInput, StreamedOutput))

    async def _spawn(
        self, command: Command, make_input: Callable[[], T], make_output: Callable[[], U]
    ) -> tuple[int, Reply, T, U, OutputPipe]:
        self._pipes = [pipe for pipe in self._pipes if not pipe.closed]
        fds: list[int] = []
        with ExitStack() as theirs:

            def opened(pipe: V) -> V:
                assert isinstance(pipe, Pipe)
                self._pipes.append(pipe)
                fds.append(pipe.theirs)
                theirs.callback(os.close, pipe.theirs)  # With that, our end closes itself.
                return pipe

            try:
                pipes = opened(make_input()), opened(make_output()), opened(OutputPipe(command.max_output))
            except OSError as error:
                raise SandboxError(f"no pipe for a command: {error}. Raise `ulimit -n`") from error
            env = {**self._env, **command.env}
            request, exited = await self.link.send("run", command.argv, env, command.cwd, _ids(command.user), fds=fds)
        return request, exited, *pipes

    async def _kill_all(self) -> None:
        await self.link.call("kill_all")

    async def _read(self, path: str) -> bytes:
        fd = await self._open(path, write=False)
        if (size := os.fstat(fd).st_size) > MAX_FILE:
            os.close(fd)
            raise too_large(path)

        def read() -> bytes:
            with open(fd, "rb") as file:
                return file.read(size)

        return await _copy(read, size)

    async def _write(self, path: str, data: bytes) -> None:
        fd = await self._open(path, write=True)

        def write() -> None:
            with open(fd, "wb") as file:
                file.write(data)

        await _copy(write, len(data))

    async def _open(self, path: str, write: bool) -> int:
        """The keeper opens it, so a planted link leads no further than the sandbox could go itself."""
        defaults = self.command_defaults
        fault, fds = await self.link.call("open", path, write, _ids(defaults.user) if defaults.switches_users else None)
        if fault:
            raise OSError(*fault, path)
        if not fds:
            raise SandboxError(f"the worker has no descriptor left for {path}. Raise `ulimit -n`")
        return fds[0]


def _ids(user: Account | None) -> tuple[int, int, tuple[int, ...]] | None:
    return (user.uid, user.gid, user.groups) if user else None


async def _copy(work: Callable[[], T], size: int) -> T:
    # Shielded, as the work must run to close its descriptor.
    return work() if size <= _INLINE else await asyncio.shield(asyncio.to_thread(work))
