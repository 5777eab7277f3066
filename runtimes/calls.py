"""The calls on a sandbox and its processes: whether any is in flight, and whose fault a failed one is."""

import asyncio
import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..protocol.errors import Failure
from ..protocol.wording import describe
from ..system.tasks import BackgroundTasks
from .command import to_bytes
from .errors import SandboxError, SandboxGone, SandboxUnsupported
from .process import Process, RunResult, StreamedProcess

_HOST_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO)
kills = BackgroundTasks(quiet=True)  # Each kill is a task of its own, so that a cancel cannot stop it halfway.


class CallTracker:
    def __init__(self, sandbox: str) -> None:
        self.failure: Failure | None = None
        self.closed: str | None = None  # the reason
        self.parent: CallTracker | None = None  # A private view's use and faults count as its sandbox's.
        self._sandbox = sandbox
        self._in_flight = 0
        self._last_call = time.monotonic()

    def idle_seconds(self) -> float:
        return 0.0 if self._in_flight else time.monotonic() - self._last_call

    @contextmanager
    def call(self, *, on_file: bool = False, is_use: bool = True) -> Iterator[None]:
        """Count a call as use, and sort what it raises into the model's doing and faults."""
        if self.closed:
            raise self._note(SandboxGone(f"sandbox {self._sandbox} {self.closed}", retryable=False))
        used = self.parent or self
        used._in_flight += is_use
        try:
            yield
        except (SandboxUnsupported, TypeError):  # The caller's to deal with: nothing broke.
            raise
        except Exception as error:
            if on_file and _is_about_a_file(error):
                raise
            cause = f"sandbox {self._sandbox} broke: {describe(error)}"
            failure = error if isinstance(error, Failure) else SandboxError(cause)
            if not self.closed:  # Closing cuts off the calls that were left running.
                self._note(failure)
            if failure is error:
                raise
            raise failure from error
        finally:
            used._in_flight -= is_use
            if is_use:
                used._last_call = time.monotonic()

    def _note(self, failure: Failure) -> Failure:
        self.failure = self.failure or failure
        return self.parent._note(failure) if self.parent else failure


class TrackedProcess(Process):
    """Makes a call on a process count as a call on its sandbox."""

    def __init__(self, tracker: CallTracker, process: Process) -> None:
        self._tracker = tracker
        self._process = process

    async def wait(self) -> RunResult:
        with self._tracker.call():
            return await self._process.wait()

    async def kill(self) -> None:
        if not self._tracker.closed:
            with self._tracker.call():
                await asyncio.shield(kills.start(self._process.kill()))


class TrackedStream(TrackedProcess, StreamedProcess):
    def __init__(self, tracker: CallTracker, process: StreamedProcess) -> None:
        super().__init__(tracker, process)
        self._streamed = process
        self._turn = asyncio.Lock()

    async def send(self, data: bytes | str) -> None:
        async with self._turn:
            with self._tracker.call():
                await self._streamed.send(to_bytes(data))

    async def end_input(self) -> None:
        async with self._turn:
            with self._tracker.call():
                await self._streamed.end_input()

    async def receive(self) -> bytes:
        with self._tracker.call(is_use=False):  # A shell that waits for its next command does not keep it open.
            return await self._streamed.receive()


def _is_about_a_file(error: Exception) -> bool:
    """Rewards score these as the model's doing, so a lost connection or a host's shortage must not pass for one."""
    return (
        isinstance(error, OSError)
        and not isinstance(error, ConnectionError | TimeoutError)
        and error.errno not in _HOST_SHORTAGES
    )
