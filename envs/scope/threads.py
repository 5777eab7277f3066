"""Runs an environment's plain functions off the event loop.

`ThreadPoolExecutor` does not fit: its threads are limited in number, so hung functions would exhaust it, and they
are joined at exit, so one hung function would keep the worker alive.
"""

import asyncio
import contextlib
import contextvars
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Coroutine
from types import FrameType
from typing import Any, TypeVar

from ...protocol.wording import format_stack
from ...system.marker import call_marked, current_attempt

T = TypeVar("T")

IDLE_SECONDS = 30.0
RETRY_SECONDS = 0.1


class _ThreadCall:
    __slots__ = ("context", "error", "function", "future", "label", "started", "thread", "value")

    def __init__(self, function: Callable[[], Any], label: str) -> None:
        self.function = function
        self.label = label
        self.context = contextvars.copy_context()
        self.future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.started = time.monotonic()
        self.thread: int | None = None  # Set while it runs.
        self.value: Any = None
        self.error: BaseException | None = None

    def run(self) -> None:
        self.thread = threading.get_ident()
        if not self.future.cancelled():
            try:
                self.value = self.context.run(call_marked, self.context.get(current_attempt, 0), self.function)
            except BaseException as error:
                self.error = error
        self.thread = None
        with contextlib.suppress(RuntimeError):  # The loop closed while the function ran.
            self.future.get_loop().call_soon_threadsafe(self._resolve)

    def frames(self) -> list[FrameType]:
        innermost = sys._current_frames().get(self.thread or 0)
        return [frame for frame, _ in traceback.walk_stack(innermost)][::-1] if innermost else []

    def _resolve(self) -> None:
        if not self.future.done():
            self.future.set_result(None)


class Threads:
    """Daemon threads, as many as there are functions blocked at once.

    While calls wait, exactly one thread is on its way to the queue, and it summons the next before it starts a call.
    So a slow call never holds up another, yet one thread works off a burst of quick ones with few wake-ups.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[_ThreadCall] = deque()
        self._idle: list[threading.Lock] = []  # Each idle thread waits on a held lock of its own.
        self._summoned = False
        self._awaited: dict[_ThreadCall, object] = {}  # With the owner of each.
        self._abandoned: list[_ThreadCall] = []
        self._loop: asyncio.AbstractEventLoop | None = None  # Set by `attach`.

    async def run(self, function: Callable[[], T], label: str, owner: object = None) -> T:
        call = _ThreadCall(function, label)
        self._awaited[call] = owner
        with self._lock:
            if not self._queue:  # Later, so that one wake-up serves all the calls from this turn of the loop.
                call.future.get_loop().call_soon(self._summon_if_needed)
            self._queue.append(call)
        try:
            await call.future
        except asyncio.CancelledError as cancelled:
            if frames := call.frames():
                self._abandoned.append(call)
                cancelled.add_note("Its thread was at:\n" + format_stack(frames))
            raise
        finally:
            del self._awaited[call]
        if call.error is not None:
            raise call.error
        return call.value

    def attach(self) -> None:
        self._loop = asyncio.get_running_loop()

    def on_event_loop(self) -> bool:
        return asyncio._get_running_loop() is not None

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """From a plain function's thread: run a coroutine on the event loop."""
        assert self._loop is not None
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def frames(self, owner: object) -> list[FrameType]:
        """Where the functions that run for `owner` are now."""
        return [frame for call, each in self._awaited.items() if each is owner for frame in call.frames()]

    def hung(self, seconds: float) -> str | None:
        """The label of a call that nobody waits for any more, and that has run for `seconds`."""
        self._abandoned = [call for call in self._abandoned if call.thread]
        # A timer can fire a little early, and a call starts a little after its timer does.
        before = time.monotonic() - seconds * 0.9
        return next((call.label for call in self._abandoned if call.started <= before), None)

    def _summon_if_needed(self) -> None:
        with self._lock:
            if self._queue:
                self._summon()

    def _summon(self) -> None:
        if self._summoned:
            return
        if self._idle:
            self._idle.pop().release()  # The most recent, so that the others time out.
        else:
            try:
                threading.Thread(target=self._serve, name="rolloutd-env", daemon=True).start()
            except RuntimeError:  # The system has no more threads, for now.
                loop = self._queue[0].future.get_loop()
                loop.call_soon_threadsafe(loop.call_later, RETRY_SECONDS, self._summon_if_needed)
                return
        self._summoned = True

    def _serve(self) -> None:
        bell = threading.Lock()
        bell.acquire()
        while True:
            self._drain(bell)
            if bell.acquire(timeout=IDLE_SECONDS):
                continue
            with self._lock:
                if not bell.acquire(blocking=False):
                    self._idle.remove(bell)
                    return

    def _drain(self, bell: "threading.Lock") -> None:
        summoned = True
        while True:
            with self._lock:
                if summoned:
                    summoned = self._summoned = False
                if not self._queue:
                    self._idle.append(bell)
                    return
                call = self._queue.popleft()
                if self._queue:
                    self._summon()
            call.run()


class Inline(Threads):
    """Runs plain functions on the calling thread, where a debugger has the terminal to itself."""

    async def run(self, function: Callable[[], T], label: str, owner: object = None) -> T:
        return function()

    def on_event_loop(self) -> bool:
        return False

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """With no daemon there is no permit to wait for, so the coroutine ends in its first step."""
        try:
            work.send(None)
        except StopIteration as ended:
            return ended.value
        raise RuntimeError("a plain function cannot wait while it runs on the event loop")
