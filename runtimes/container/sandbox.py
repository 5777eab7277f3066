"""A container as a sandbox: its commands and its files."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from .. import guest as shell
from ..command import Command
from ..errors import SandboxError
from ..process import Process, StreamedProcess
from ..sandbox import MAX_FILE, HostAccess, Sandbox, too_large
from .engine import engine_call
from .link import ContainerLink
from .process import DRAIN, DRAIN_ON_SIGNAL, ContainerProcess, ContainerStream

TRANSFER_TIMEOUT = 600


class ContainerSandbox(Sandbox):
    def __init__(self, link: ContainerLink, host: HostAccess, limits: str) -> None:
        super().__init__(link.name, shell.WORKDIR, host)
        self._link = link
        self._limits = limits  # shell text that goes before each command
        self.command_defaults.switches_users = True
        self.open_view: Callable[[list[str]], AbstractAsyncContextManager[Sandbox]] = super()._open_private

    def _open_private(self, paths: list[str]) -> AbstractAsyncContextManager[Sandbox]:
        return self.open_view(paths)

    async def _start(self, command: Command) -> Process:
        # DRAIN waits for the end of the connection's input, so the input is counted into a file.
        setup = f"{DRAIN}; exec < /dev/null"
        if command.stdin:
            setup = (
                f'mkdir -p /tmp; file=/tmp/.stdin.$$; head -c {len(command.stdin)} > "$file" || exit 126; '
                f'{DRAIN}; exec < "$file"; rm "$file"'
            )
        script = f"{setup}; {self._limits}{shell.exec_text(command)}"
        process = ContainerProcess(self._link, script, command.stdin, command.max_output, command.user)
        await process.started()
        return process

    async def _start_streamed(self, command: Command) -> StreamedProcess:
        script = f"{DRAIN_ON_SIGNAL}; {self._limits}{shell.exec_text(command)}"
        process = ContainerStream(self._link, script, command.max_output, command.user)
        await process.started()
        return process

    async def _read(self, path: str) -> bytes:
        script = f'{{ {shell.check_readable(path)}; }} && exec head -c {MAX_FILE + 1} "$file"'
        output = await self._transfer(path, script, b"", MAX_FILE + 32)
        end = output.index(b"\n")
        size = int(output[:end])
        del output[: end + 1]
        if len(output) > MAX_FILE:
            raise too_large(path)
        if len(output) < size and not path.startswith("/sys/"):  # Files there overstate their size.
            raise await self._blame(SandboxError(f"{len(output)} of the {size} bytes of {path} arrived"))
        return bytes(output)

    async def _write(self, path: str, data: bytes) -> None:
        # All of the data is read even on failure: hanging up on a sender can lose the complaint.
        store = f'({shell.make_writable(path)}; cat > "$file" && stat -L -c %s "$file")'
        script = f"head -c {len(data)} | {{ {store} || {{ cat > /dev/null; exit 1; }}; }}"
        if (size := int(await self._transfer(path, script, data, 1 << 16))) != len(data):
            raise await self._blame(SandboxError(f"{size} of the {len(data)} bytes of {path} arrived"))

    async def _kill_all(self) -> None:
        await self._link.kill("all")

    async def _transfer(self, path: str, script: str, data: bytes, limit: int) -> bytearray:
        process = ContainerProcess(self._link, script, data, limit, self.command_defaults.user)
        await process.started()
        try:
            async with engine_call(f"transfer {path}", TRANSFER_TIMEOUT):
                exit_code = await process.exit_code()
        except BaseException:
            process.abandon()
            raise
        if exit_code:
            raise await self._blame(shell.file_error(path, process.stderr.text))
        return process.stdout.data

    async def _blame(self, error: Exception) -> Exception:
        """A transfer needs processes and programs, and it is no fault of ours if the model has taken them."""
        return error if isinstance(error, OSError) else await self._link.tasks.run(self._link.damage()) or error
