"""A container as a sandbox: its keeper, its processes and its files."""

import asyncio
import errno
import itertools
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .. import guest as shell
from ..errors import SandboxError, SandboxGone
from ..guest import SandboxTasks
from ..sandbox import MAX_FILE, Command, HostAccess, Process, RunResult, Sandbox, too_large
from ..spec import MIB
from .engine import EngineError, engine_call

if TYPE_CHECKING:
    from aiodocker.containers import DockerContainer
    from aiodocker.execs import Exec
    from aiodocker.stream import Stream

# The API cannot signal an exec, and a second exec cannot start once processes have run out, so PID 1 kills on request.
# As PID 1 it is safe from `kill -9 -1`, and has to reap orphans. It exits, and the container with it, when the
# worker's connection closes. Each answer counts the container's threads, and the programs left of those that we need.
KEEPER = f"""
{shell.KILL_MARKED}
trap '' HUP INT QUIT TERM
trap 'interrupted=1' CHLD
while :; do
    interrupted=
    if read -r number mark group; then
        case $mark in
            all) kill -KILL -1;;
            [0-9]*) kill_marked $mark; [ -z "$group" ] || kill -KILL -$group;;
        esac 2>/dev/null
        hash -r; tools=0
        for tool in sh env head cat stat tee mkdir; do command -v $tool > /dev/null && tools=$((tools + 1)); done
        set -- /proc/[0-9]*/task/*
        echo "<$number $# $tools>"
    elif [ -z "$interrupted" ]; then
        exit
    fi
    jobs > /dev/null
done
"""

# Every exec starts this way: it takes its mark, says so with its pid, and only then is sent a line to run. So nothing
# runs unmarked or after a cancel, and an exec that the engine failed to start is not taken for a command that failed.
LAUNCHER = "{mark}; echo $$; nl='\n'; IFS= read -r line || exit; eval \"eval $line\""
TRANSFER_TIMEOUT = 600

# The engine closes a command's output when it ends, and a server left in the background would die at its next log
# line. This holds both pipes open, and starts to empty them once the worker has hung up.
DRAIN = "(exec 3< /dev/stdout 4< /dev/stderr 5<&0 > /dev/null 2>&1; { read _ <&5; cat <&4 & exec cat <&3; } &)"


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


class ContainerLink:
    """A worker's connection to one container's keeper, and the tasks that end when the container does."""

    def __init__(self, name: str, container: "DockerContainer", timeout: float, processes: int | None) -> None:
        self.name = name
        self.container = container
        self.timeout = timeout
        self.tasks = SandboxTasks(name)
        self.marks = itertools.count(shell.FIRST_MARK)
        self._processes = processes
        self._tools = 0
        self._requests = itertools.count()
        self._keeper = container.attach(stdin=True, stdout=True, stderr=True)
        self.last_words = b""  # The end of the keeper's stderr.
        self._turn = asyncio.Lock()

    async def boot(self) -> None:
        await self._keeper.__aenter__()  # First: on a container that has ended, Docker would wait for its next start.
        await self.container.start()
        _, self._tools = await self._ask("")

    async def close(self) -> None:
        await self.tasks.aclose()
        await _hang_up(self._keeper)

    async def check_alive(self) -> None:
        await self._ask("")

    async def damage(self) -> OSError | None:
        """What the model's code has done that explains why nothing can start. Raises if the container has stopped."""
        threads, tools = await self._ask("")
        if tools < self._tools:
            return OSError(errno.ENOEXEC, "The sandbox's shell or core programs were removed")
        if self._processes and 2 * threads >= self._processes:  # A fork bomb's count goes up and down.
            return OSError(errno.EAGAIN, "The sandbox has too many processes")
        return None

    async def kill(self, request: str) -> None:
        await self.tasks.outcome(self.tasks.start(self._ask(request)))

    async def _ask(self, request: str) -> tuple[int, int]:
        async with self._turn, engine_call("reach the container", self.timeout):
            number = next(self._requests)
            heard = b""
            with suppress(OSError, AssertionError):  # aiodocker asserts that its connection is open.
                await self._keeper.write_in(f"{number} {request}\n".encode())
            with suppress(OSError, AssertionError):
                while message := await self._keeper.read_out():
                    if message.stream == 2:
                        self.last_words = (self.last_words + message.data)[-500:]
                        continue
                    heard = heard[-64:] + message.data
                    if answer := re.search(rb"<%d (\d+) (\d+)>" % number, heard):
                        return int(answer[1]), int(answer[2])
        raise SandboxGone(f"container {self.name} has stopped")


class ContainerProcess(Process):
    def __init__(self, link: ContainerLink, script: str, stdin: bytes, max_output: int) -> None:
        self.stdout = CappedOutput(max_output)
        self.stderr = CappedOutput(max_output)
        self._link = link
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
            async with engine_call("start a command", self._link.timeout):
                launcher = ["sh", "-c", LAUNCHER.format(mark=shell.set_mark(self._mark))]
                execution = await self._link.container.exec(launcher, stdin=True, workdir="/")
            await self._converse(execution.start(), script, stdin)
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
        sending = None
        try:
            async with engine_call("start a command", self._link.timeout):
                greeting = await stream.read_out()
            said = greeting.data.decode(errors="replace").strip() if greeting else "it ended in silence"
            if not said.isdecimal():
                raise EngineError(f"the container engine could not start a command: {said}")
            self._pid.set_result(int(said))
            line = shlex.quote(script).replace("\n", "'\"$nl\"'") + "\n"
            sending = self._link.tasks.start(_send(stream, line.encode(), stdin))
            async with engine_call("pass on a command's output", None):
                with suppress(ConnectionResetError):  # How a command that left input unread ends.
                    while message := await stream.read_out():
                        (self.stdout if message.stream == 1 else self.stderr).add(message.data)
        finally:
            if sending:
                sending.cancel()
            await _hang_up(stream)


async def _send(stream: "Stream", line: bytes, stdin: bytes) -> None:
    await stream.write_in(line + stdin[:MIB])
    for start in range(MIB, len(stdin), MIB):
        await stream.write_in(stdin[start : start + MIB])


async def _exit_code(execution: "Exec") -> int:
    while (state := await execution.inspect())["Running"] or state["ExitCode"] is None:
        await asyncio.sleep(0.01)  # The output can end a moment before the engine has noted the exit.
    return state["ExitCode"]


async def _hang_up(stream: "Stream") -> None:
    with suppress(AssertionError, OSError, RuntimeError):  # The engine may have hung up first.
        await stream.close()


class ContainerSandbox(Sandbox):
    def __init__(self, link: ContainerLink, host: HostAccess, limits: str) -> None:
        super().__init__(link.name, shell.WORKDIR, host)
        self._link = link
        self._limits = limits  # shell text that goes before each command

    async def _start(self, command: Command) -> Process:
        # The API has no end of file short of hanging up, so the input is counted into a file.
        setup = f"{DRAIN}; exec < /dev/null"
        if command.stdin:
            setup = (
                f'mkdir -p /tmp; file=/tmp/.stdin.$$; head -c {len(command.stdin)} > "$file" || exit 126; '
                f'{DRAIN}; exec < "$file"; rm "$file"'
            )
        script = f"{setup}; {self._limits}{shell.exec_text(command)}"
        return await self._launch(script, command.stdin, command.max_output)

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
        process = await self._launch(script, data, limit)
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

    async def _launch(self, script: str, stdin: bytes, max_output: int) -> ContainerProcess:
        process = ContainerProcess(self._link, script, stdin, max_output)
        await process.started()
        return process
