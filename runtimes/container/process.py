"""A command in a container, as one of the engine's execs."""

import asyncio
import shlex
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .. import guest as shell
from ..process import Process, RunResult, StreamedProcess
from ..spec import MIB
from ..users import Account
from .engine import EngineError, engine_call
from .link import ContainerLink, hang_up

if TYPE_CHECKING:
    from aiodocker.execs import Exec
    from aiodocker.stream import Stream

# Every exec starts this way: it takes its mark, says so with its pid, and only then is sent a line to run. So nothing
# runs unmarked or after a cancel, and an exec that the engine failed to start is not taken for a command that failed.
LAUNCHER = "{mark}; echo $$; nl='\n'; IFS= read -r line || exit; eval \"eval $line\""

# The engine closes a command's output when it ends, and a server left in the background would die at its next log
# line. This holds both pipes open, and starts to empty them once the worker has hung up.
DRAIN = "(exec 3< /dev/stdout 4< /dev/stderr 5<&0 > /dev/null 2>&1; { read _ <&5; cat <&4 & exec cat <&3; } &)"
# The same for a streamed command, whose input is its own. The keeper sends the signal, which other processes ignore.
DRAIN_ON_SIGNAL = (
    "(exec 3< /dev/stdout 4< /dev/stderr < /dev/null > /dev/null 2>&1; "
    "{ trap 'kill $!; cat <&4 & exec cat <&3' URG; sleep 2147483647 & wait; } &)"
)


@dataclass(slots=True)
class CappedOutput:
    limit: int
    data: bytearray = field(default_factory=bytearray)
    truncated: bool = False

    def add(self, chunk: bytes) -> None:
        room = self.limit - len(self.data)
        self.data += chunk[:room]
        self.truncated |= len(chunk) > room

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


class ContainerProcess(Process):
    def __init__(self, link: ContainerLink, script: str, stdin: bytes, max_output: int, user: Account | None) -> None:
        self.stdout = CappedOutput(max_output)
        self.stderr = CappedOutput(max_output)
        self._link = link
        self._user = user
        self._mark = next(link.marks)
        self._pid: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._task = link.tasks.start(self._live(script, stdin))

    async def started(self) -> None:
        try:
            await asyncio.wait([self._pid, self._task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self.abandon()
            raise
        if not self._pid.done():
            await self.exit_code()

    def abandon(self) -> None:
        self._task.cancel()
        if self._pid.done():
            self._link.tasks.start(self._link.kill(f"{self._mark} {self._pid.result()}"))

    async def exit_code(self) -> int:
        return await self._link.tasks.outcome(self._task)

    async def wait(self) -> RunResult:
        exit_code = await self.exit_code()
        truncated = self.stdout.truncated or self.stderr.truncated
        return RunResult(exit_code, self.stdout.text, self.stderr.text, truncated=truncated)

    async def kill(self) -> None:
        group = "" if self._task.done() else self._pid.result()  # An ended command's pid may be another's by now.
        await self._link.kill(f"{self._mark} {group}")
        async with engine_call("end a killed command", self._link.timeout):
            await asyncio.wait([self._task])

    async def _live(self, script: str, stdin: bytes) -> int:
        try:
            async with AsyncExitStack() as connected:
                async with self._link.starting(), engine_call("start a command", self._link.timeout):
                    launcher = ["sh", "-c", LAUNCHER.format(mark=shell.set_mark(self._mark))]
                    execution = await self._link.container.exec(
                        launcher, stdin=True, workdir="/", user=_ids(self._user)
                    )
                    connected.push_async_callback(hang_up, stream := execution.start())
                    greeting = await stream.read_out()
                said = greeting.data.decode(errors="replace").strip() if greeting else "it ended in silence"
                if not said.isdecimal():
                    raise EngineError(f"the container engine could not start a command: {said}")
                self._pid.set_result(int(said))
                await self._converse(stream, script, stdin)
            async with engine_call("report an exit code", self._link.timeout):
                exit_code = await _exit_code(execution)
        except EngineError:
            damage = await self._link.damage()
            if not damage or self._pid.done():
                raise
            self.stderr.add(f"{damage.strerror}\n".encode())
            return 126
        if exit_code:  # A container's death looks like a command's.
            await self._link.check_alive()
        return exit_code

    async def _converse(self, stream: "Stream", script: str, stdin: bytes) -> None:
        line = shlex.quote(script).replace("\n", "'\"$nl\"'") + "\n"
        sending = self._link.tasks.start(self._feed(stream, line.encode(), stdin))
        try:
            async with engine_call("pass on a command's output", None):
                with suppress(ConnectionResetError):  # How a command that left input unread ends.
                    while message := await stream.read_out():
                        if message.stream == 1:
                            await self._keep(message.data)
                        else:
                            self.stderr.add(message.data)
        finally:
            sending.cancel()

    async def _feed(self, stream: "Stream", line: bytes, stdin: bytes) -> None:
        await stream.write_in(line + stdin[:MIB])
        for start in range(MIB, len(stdin), MIB):
            await stream.write_in(stdin[start : start + MIB])

    async def _keep(self, output: bytes) -> None:
        self.stdout.add(output)


class ContainerStream(ContainerProcess, StreamedProcess):
    def __init__(self, link: ContainerLink, script: str, max_output: int, user: Account | None) -> None:
        super().__init__(link, script, b"", max_output, user)
        self._input: asyncio.Future[Stream] = asyncio.get_running_loop().create_future()
        self._unreceived = bytearray()
        self._arrived, self._taken = asyncio.Event(), asyncio.Event()
        self._killed = self._input_ended = False
        self._task.add_done_callback(lambda _: self._arrived.set())

    async def send(self, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if stream := await self._open_input():
            sending = self._link.tasks.start(_send_or_drop(stream, data))
            await asyncio.wait([sending, self._task], return_when=asyncio.FIRST_COMPLETED)
            sending.cancel()

    async def end_input(self) -> None:
        if stream := await self._open_input():
            self._input_ended = True
            # aiodocker can close only both directions.
            if stream._resp and (connection := stream._resp.connection) and connection.transport:
                with suppress(OSError, RuntimeError):
                    connection.transport.write_eof()

    async def receive(self) -> bytes:
        while not self._unreceived and not self._task.done():
            self._arrived.clear()
            await self._arrived.wait()
        chunk, self._unreceived = bytes(self._unreceived), bytearray()
        self._taken.set()
        if not chunk:
            await self.exit_code()  # Raises if the container ended it.
        return chunk

    async def kill(self) -> None:
        self._killed = True
        self._taken.set()
        await super().kill()

    async def _open_input(self) -> "Stream | None":
        await asyncio.wait([self._input, self._task], return_when=asyncio.FIRST_COMPLETED)
        return None if self._task.done() or self._input_ended else self._input.result()

    async def _live(self, script: str, stdin: bytes) -> int:
        exit_code = await super()._live(script, stdin)
        if self._pid.done():
            await self._link.kill(f"drain {self._pid.result()}")
        return exit_code

    async def _feed(self, stream: "Stream", line: bytes, stdin: bytes) -> None:
        await stream.write_in(line)
        self._input.set_result(stream)

    async def _keep(self, output: bytes) -> None:
        if len(self._unreceived) < 2 * MIB:  # Past that it has been killed, and no one receives.
            self._unreceived += output
        self._arrived.set()
        while len(self._unreceived) >= MIB and not self._killed:
            self._taken.clear()
            await self._taken.wait()


async def _send_or_drop(stream: "Stream", data: bytes) -> None:
    with suppress(OSError, AssertionError, RuntimeError):  # aiodocker's ways to say that the connection has closed
        for start in range(0, len(data), MIB):
            await stream.write_in(data[start : start + MIB])


def _ids(user: Account | None) -> str:
    """An engine adds a user's further groups only if it is given no group."""
    return "" if user is None else str(user.uid) if user.groups else f"{user.uid}:{user.gid}"


async def _exit_code(execution: "Exec") -> int:
    while (state := await execution.inspect())["Running"] or state["ExitCode"] is None:
        await asyncio.sleep(0.01)  # The output can end a moment before the engine has noted the exit.
    return state["ExitCode"]
