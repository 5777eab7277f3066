"""A cache of results that many rollouts wait for at once."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from contextvars import Context
from time import monotonic
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Once(Generic[T]):
    """Each result is made by one task. `keep_result` and `keep_fault` are the seconds until it is made again."""

    def __init__(self, size: int, keep_result: float, keep_fault: float) -> None:
        self._size = size
        self._keep_result = keep_result
        self._keep_fault = keep_fault
        self._tasks: dict[Hashable, tuple[asyncio.Future[T], float]] = {}

    async def get(self, key: Hashable, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return await asyncio.shield(self.start(key, make))

    def start(self, key: Hashable, make: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Future[T]:
        task, started = self._tasks.pop(key, (None, 0.0))
        if task is None or (task.done() and monotonic() - started > self._lifetime(task)):
            # The caller's context would keep its rollout in memory for as long as the result is kept.
            task, started = asyncio.create_task(make(), context=Context()), monotonic()
            task.add_done_callback(self._lifetime)  # Reads the exception, even if every waiter has left.
        self._tasks[key] = task, started
        if len(self._tasks) > self._size:
            del self._tasks[next(iter(self._tasks))]
        return task

    def cancel(self) -> None:
        for task, _ in self._tasks.values():
            task.cancel()
        self._tasks.clear()

    def _lifetime(self, task: asyncio.Future[T]) -> float:
        return self._keep_fault if task.cancelled() or task.exception() else self._keep_result
