"""Work on a sandbox that must end when the sandbox does, however stuck the service behind it is."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from .errors import SandboxGone

T = TypeVar("T")


class Tasks:
    def __init__(self, sandbox: str) -> None:
        self._sandbox = sandbox
        self._running: set[asyncio.Task[Any]] = set()
        self._closed = False

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        if self._closed:
            task.cancel()
        return task

    async def outcome(self, task: asyncio.Task[T]) -> T:
        """Cancelling this leaves the task running."""
        await asyncio.wait([task])
        if task.cancelled():
            raise SandboxGone(f"sandbox {self._sandbox} is closed", retryable=False)
        return task.result()

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Cancelling this cancels the work."""
        task = self.spawn(work)
        try:
            return await self.outcome(task)
        finally:
            task.cancel()

    async def close(self) -> None:
        self._closed = True
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
