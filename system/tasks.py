"""Background tasks with an owner."""

import asyncio
from collections.abc import Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from types import FrameType
from typing import Any, TypeVar

from ..protocol.wording import MAX_TRACEBACK, clip, format_stack

T = TypeVar("T")


class BackgroundTasks:
    """A set of running tasks. The event loop holds a task only weakly, so each needs an owner like this one.

    With `quiet`, an exception that nobody awaits is not logged.
    """

    def __init__(self, *, quiet: bool = False) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._quiet = quiet

    def __len__(self) -> int:
        return len(self._tasks)

    def __iter__(self) -> Iterator[asyncio.Task[Any]]:
        return iter(self._tasks.copy())

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` in an empty context, so that it does not belong to the rollout that happened to start it."""
        return self.add(asyncio.create_task(work, context=Context()))

    def add(self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def wait(self, timeout: float | None = None) -> None:
        """Wait for the tasks that are running now. A cancel ends only the wait."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)

    async def aclose(self) -> None:
        self.cancel()
        await self.wait()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if self._quiet and not task.cancelled():
            task.exception()


class TaskWatch:
    """Counts tasks as they end. `asyncio.wait` would cost every request more CPU and memory."""

    def __init__(self, tasks: list[asyncio.Task[Any]]) -> None:
        self.running = len(tasks)
        self.error: BaseException | None = None  # The first that a task raised.
        self._woken: asyncio.Future[None] | None = None
        for task in tasks:
            task.add_done_callback(self._on_end)

    async def next_end(self, timeout: float | None) -> None:
        """Wait until a task ends, for at most `timeout` seconds."""
        loop = asyncio.get_running_loop()
        self._woken = loop.create_future()
        timer = None if timeout is None else loop.call_later(timeout, self._wake)
        try:
            await self._woken
        finally:
            if timer:
                timer.cancel()

    def _on_end(self, task: asyncio.Task[Any]) -> None:
        self.running -= 1
        if not task.cancelled() and (error := task.exception()):
            self.error = self.error or error
        self._wake()

    def _wake(self) -> None:
        if self._woken and not self._woken.done():
            self._woken.set_result(None)


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but it also works below a running loop, as in an async test or a notebook."""
    if asyncio._get_running_loop() is None:
        return asyncio.run(work)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()


async def run_all(*work: Coroutine[Any, Any, T], until: Any = asyncio.FIRST_EXCEPTION) -> T:
    """Run coroutines together, and give the result of one that ended.

    The first exception, or with FIRST_COMPLETED the first end, cancels the others.
    """
    tasks = BackgroundTasks(quiet=True)
    try:
        done, _ = await asyncio.wait([tasks.add(asyncio.create_task(each)) for each in work], return_when=until)
    finally:
        await tasks.aclose()
    return [task.result() for task in done].pop()


def awaited_frames(task: asyncio.Task[Any] | None) -> Iterator[FrameType]:
    """The frames of a suspended task, outermost first."""
    coroutine = task and task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = getattr(coroutine, "cr_await", None)


def format_task_stacks(tasks: Iterable[asyncio.Task[Any]]) -> str:
    """Where these tasks wait in the user's code. Each place is shown once."""
    stacks = {format_stack(awaited_frames(task)) for task in tasks}
    return clip("\n".join(sorted(filter(None, stacks))), MAX_TRACEBACK)
