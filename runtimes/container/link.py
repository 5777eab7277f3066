"""A container's keeper, which is its first process, and a worker's connection to it."""

import asyncio
import errno
import itertools
import re
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from ...system.tasks import BackgroundTasks
from .. import guest as shell
from ..errors import SandboxGone
from ..guest import SandboxTasks
from .engine import engine_call

if TYPE_CHECKING:
    from aiodocker.containers import DockerContainer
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
            drain) kill -URG -$group;;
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

_pauses = BackgroundTasks(quiet=True)  # So that a cancel cannot leave a container paused.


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
        self._pause_turn = asyncio.Lock()
        self._starts: set[asyncio.Future[None]] = set()

    async def boot(self) -> None:
        await self._keeper.__aenter__()  # First: on a container that has ended, Docker would wait for its next start.
        await self.container.start()
        _, self._tools = await self._ask("")

    async def close(self) -> None:
        await self.tasks.aclose()
        await hang_up(self._keeper)

    @asynccontextmanager
    async def starting(self) -> AsyncIterator[None]:
        """Hold while an exec starts. An engine refuses one in a paused container, so a pause and a start take turns."""
        async with self._pause_turn:
            self._starts.add(started := asyncio.get_running_loop().create_future())
        try:
            yield
        finally:
            self._starts.remove(started)
            started.set_result(None)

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

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        async def change(request: Coroutine[Any, Any, None]) -> None:
            async with engine_call("pause or resume a container", self.timeout):
                await request

        async def resume() -> None:
            await asyncio.wait([pausing])
            if not pausing.exception():
                await change(self.container.unpause())

        async with self._pause_turn:
            if self._starts:
                await asyncio.wait(self._starts)
            pausing = _pauses.start(change(self.container.pause()))
            try:
                await asyncio.shield(pausing)
                yield
            finally:
                await asyncio.shield(_pauses.start(resume()))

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


async def hang_up(stream: "Stream") -> None:
    with suppress(AssertionError, OSError, RuntimeError):  # The engine may have hung up first.
        await stream.close()
