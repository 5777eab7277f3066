"""Keeps a number of groups in flight, from a lazy supply of tasks."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable
from typing import Any

from ..protocol.errors import Cancelled, Draining
from ..protocol.trace import Trace


async def stream_groups(
    tasks: Iterable[Any] | AsyncIterable[Any],
    run: Callable[[Any], Awaitable[list[Trace]]],
    limit: int,
    is_closed: Callable[[], bool],
) -> AsyncGenerator[list[Trace], None]:
    """A group counts towards `limit` until it is taken, so a slow consumer holds the supply back."""
    room = asyncio.Semaphore(limit)
    finished: asyncio.Queue[asyncio.Future[Any]] = asyncio.Queue()
    open_jobs: set[asyncio.Future[Any]] = set()

    def start(work: Awaitable[Any]) -> asyncio.Future[Any]:
        job = asyncio.ensure_future(work)
        open_jobs.add(job)
        job.add_done_callback(finished.put_nowait)
        return job

    async def supply() -> None:
        await room.acquire()
        async for task in tasks if isinstance(tasks, AsyncIterable) else _asynchronous(tasks):
            start(run(task))
            await room.acquire()

    supplier = start(supply())
    draining: Draining | None = None
    try:
        while open_jobs:
            job = await finished.get()
            open_jobs.remove(job)
            room.release()
            if job is supplier:
                if not draining:
                    job.result()
            elif isinstance(error := job.exception(), Draining):
                draining = error  # Raising now would cancel the groups that the daemon is finishing.
                supplier.cancel()
            elif not isinstance(error, Cancelled) or is_closed():  # One cancelled by tag or version is skipped.
                yield job.result()
        if draining:
            raise draining
    finally:
        for job in open_jobs:
            job.cancel()
        await asyncio.gather(*open_jobs, return_exceptions=True)


async def _asynchronous(tasks: Iterable[Any]) -> AsyncGenerator[Any, None]:
    for task in tasks:
        yield task
