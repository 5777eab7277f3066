"""Keeps a number of groups in flight, from a lazy supply of tasks."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable
from typing import Any

from ..protocol.errors import Cancelled, Draining
from ..protocol.messages import CancelRequest
from ..protocol.trace import Trace


class Cancels:
    """The cancels that each group of a stream or a feed has met since it was sent. It may have finished before one."""

    def __init__(self) -> None:
        self.by_job: dict[Any, dict[str | None, int | None]] = {}  # The strictest for each tag.

    def add(self, wanted: CancelRequest) -> None:
        for met in self.by_job.values():
            before = met.get(wanted.tag, wanted.older_than)
            met[wanted.tag] = None if before is None or wanted.older_than is None else max(before, wanted.older_than)


def is_cancelled(group: list[Trace], met: dict[str | None, int | None]) -> bool:
    version = min((trace.policy_version for trace in group if trace.policy_version is not None), default=None)
    return any(CancelRequest(None, *wanted).selects("", group[0].tags, version) for wanted in met.items())


async def stream_groups(
    tasks: Iterable[Any] | AsyncIterable[Any],
    run: Callable[[Any], Awaitable[list[Trace]]],
    limit: int,
    is_closed: Callable[[], bool],
    cancels: Cancels,
) -> AsyncGenerator[list[Trace], None]:
    """A group counts towards `limit` until it is taken, so a slow consumer holds the supply back."""
    room = asyncio.Semaphore(limit)
    finished: asyncio.Queue[asyncio.Future[Any]] = asyncio.Queue()
    open_jobs = cancels.by_job

    def start(work: Awaitable[Any]) -> asyncio.Future[Any]:
        job = asyncio.ensure_future(work)
        open_jobs[job] = {}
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
            met = open_jobs.pop(job)
            room.release()
            if job is supplier:
                if not draining:
                    job.result()
            elif isinstance(error := job.exception(), Draining):
                draining = error  # Raising now would cancel the groups that the daemon is finishing.
                supplier.cancel()
            elif isinstance(error, Cancelled) and not is_closed():
                continue  # By tag or version.
            elif not is_cancelled(job.result(), met):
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
