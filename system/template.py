"""The parent's side of a template: starts it, asks it for children, and hears of their exits."""

import asyncio
import signal
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import structlog
from msgspec import Struct

from ..protocol.errors import SetupError
from . import linux
from .helper import Helper
from .tasks import BackgroundTasks

# Maths libraries start a thread for each core on import, after which a fork is unsafe.
_SINGLE_THREADED = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_THREADS_WARNING = (
    "loading started threads, so each process is spawned afresh, which is slower than a fork. "
    "Start threads in setup(), or in a tool's first call."
)


class LoadOrder(Struct, tag=True):
    spec: bytes
    mark: int | None


class ForkOrder(Struct, tag=True):
    name: str
    mark: int | None
    linked: bool  # A socket for the child comes with this message.


class KillOrder(Struct, tag=True):
    name: str
    after: float  # Seconds.
    warning: int | None  # A signal to send at once.


class Loaded(Struct, tag=True):
    info: Any
    threads: int = 1  # With more than one, each child is started afresh and loads the code itself.


class LoadFailed(Struct, tag=True):
    cause: str


class Forked(Struct, tag=True):
    name: str
    pid: int


class Exited(Struct, tag=True):
    name: str
    cause: str  # Completes "the process ...".


TemplateOrder = LoadOrder | ForkOrder | KillOrder
TemplateReport = Loaded | LoadFailed | Forked | Exited


class Template:
    """Runs `command`, a program that calls `forkserver.run_template`. It ends with `aclose`, or with this process."""

    def __init__(
        self, name: str, command: list[str], spec: bytes, env: Mapping[str, str], mark: int | None = None, **popen: Any
    ) -> None:
        # Called with the children that end with the template, before the exit of any of them is reported.
        self.on_lost: Callable[[list[str]], None] = lambda _: None
        self._helper: Helper[TemplateReport] = Helper(command, TemplateReport, {**_SINGLE_THREADED, **env}, **popen)
        self._helper.messages.post(LoadOrder(spec, mark))
        self._name, self._mark = name, mark
        self._outcome: asyncio.Future[Loaded | LoadFailed] = asyncio.get_running_loop().create_future()
        self._exits: dict[str, asyncio.Future[str]] = {}
        self._marks: dict[str, int | None] = {}
        self._pids: dict[str, int] = {}
        self._tasks = BackgroundTasks()
        self._listening = self._tasks.start(self._listen())
        self._tasks.start(self._reap())

    @property
    def alive(self) -> bool:
        return not (self._listening.done() or self._listening.cancelling())

    @property
    def children(self) -> int:
        """How many are running or starting."""
        return len(self._exits)

    async def loaded(self) -> Loaded:
        """Wait for the load. Raises SetupError with its cause."""
        outcome: Loaded | LoadFailed = await asyncio.shield(self._outcome)
        if isinstance(outcome, LoadFailed):
            raise SetupError(outcome.cause)
        return outcome

    def fork(self, name: str, mark: int | None = None, link: socket.socket | None = None) -> asyncio.Future[str]:
        """Start a child, which takes `link` over. The future gets words that complete "the process ...".

        It resolves once the child's descendants are gone too. Await it only through a shield.
        """
        exited = asyncio.get_running_loop().create_future()
        if self.alive:
            self._exits[name], self._marks[name] = exited, mark
            self._helper.messages.post(ForkOrder(name, mark, link is not None), link)
        else:
            exited.set_result("had no template")
            if link:
                link.close()
        return exited

    def kill(self, name: str, after: float = 0.0, warning: int | None = None) -> None:
        if self.alive and name in self._exits:
            self._helper.messages.post(KillOrder(name, after, warning))

    async def aclose(self) -> None:
        """End the template, its children and all that they started."""
        self._listening.cancel()
        await self._tasks.wait()

    async def _listen(self) -> None:
        with suppress(EOFError):
            while True:
                match report := await self._helper.messages.listen():
                    case Forked():
                        self._pids[report.name] = report.pid
                    case Exited():
                        self._pids.pop(report.name, None)
                        del self._marks[report.name]
                        self._exits.pop(report.name).set_result(report.cause)
                    case _:
                        if isinstance(report, Loaded) and report.threads > 1:
                            structlog.get_logger().warning(_THREADS_WARNING, of=self._name, threads=report.threads)
                        self._outcome.set_result(report)

    async def _reap(self) -> None:
        await asyncio.wait([self._listening])
        self.on_lost(list(self._exits))
        self._helper.messages.hang_up()
        # One that closed its socket is exiting already, and a signal could replace its own status.
        code = await self._helper.stop(signal.SIGHUP if self._listening.cancelled() else None)
        if code:  # It was killed, or crashed, and so has cleaned up nothing.
            for pid in (self._helper.process.pid, *self._pids.values()):
                linux.send_signal(-pid, signal.SIGKILL)
        if self._mark:
            linux.kill_marked({self._mark, *self._marks.values()}.__contains__)
        how = linux.describe_exit(code)
        if not self._outcome.done():
            self._outcome.set_result(LoadFailed(f"the process that was loading it {how}"))
        while self._exits:
            self._exits.popitem()[1].set_result(f"ended with its template, which {how}")
