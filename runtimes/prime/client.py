"""The SDK's client, shared by all of an event loop's sandboxes so that their polls travel together."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Generic, TypeVar

import structlog
from prime_sandboxes import AsyncSandboxClient, BackgroundJob

from ..errors import SandboxError
from .calls import PrimeError, prime_call

BATCH = 100  # the most that the service takes

Item = TypeVar("Item")
log = structlog.get_logger()


class Poller(Generic[Item]):
    """Asks about everything awaited, on one clock. The SDK joins only the polls that fall within 25 ms."""

    def __init__(self, finished: Callable[[list[Item]], Awaitable[Iterable[bool]]], interval: float) -> None:
        self._finished = finished
        self._interval = interval
        self._waiting: dict[asyncio.Event, Item] = {}
        self._task: asyncio.Task[None] | None = None

    async def wait(self, item: Item, wake: asyncio.Event) -> None:
        """Return when `wake` is set, or the item is worth a look of its own: it has finished, or its batch failed."""
        self._waiting[wake] = item
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._poll())
        try:
            await wake.wait()
        finally:
            del self._waiting[wake]

    async def aclose(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _poll(self) -> None:
        while self._waiting:
            await asyncio.sleep(self._interval)
            waiting = [(wake, item) for wake, item in self._waiting.items() if not wake.is_set()]
            await asyncio.gather(*(self._ask(dict(waiting[at : at + BATCH])) for at in range(0, len(waiting), BATCH)))

    async def _ask(self, batch: dict[asyncio.Event, Item]) -> None:
        try:
            finished = await self._finished(list(batch.values()))
        except SandboxError as error:  # One dead sandbox fails a whole batch of jobs.
            log.debug("a batched poll failed", cause=str(error))
            finished = [True] * len(batch)
        for wake, done in zip(batch, finished, strict=True):
            if done:
                wake.set()


class Client:
    def __init__(self, call_timeout: float, poll_interval: float) -> None:
        self.sdk = AsyncSandboxClient()
        self.call_timeout = call_timeout
        self.creations = Poller(self._created, poll_interval)
        self.jobs = Poller(self._completed, poll_interval)

    async def aclose(self) -> None:
        await self.creations.aclose()
        await self.jobs.aclose()
        await self.sdk.aclose()

    async def find(self, label: str) -> dict[str, list[str]]:
        """The labels of each live sandbox that has this one. The service does not say how it combines several."""
        found: dict[str, list[str]] = {}
        cursor = None
        while True:
            async with prime_call("list sandboxes", self.call_timeout):
                page = await self.sdk.list(labels=[label], exclude_terminated=True, cursor=cursor)
            found |= {sandbox.id: sandbox.labels for sandbox in page.sandboxes if label in sandbox.labels}
            if not (cursor := page.next_cursor):
                return found

    async def delete(self, sandbox_id: str) -> None:
        try:
            async with prime_call(f"delete sandbox {sandbox_id}", self.call_timeout):
                await self.sdk.delete(sandbox_id)
        except PrimeError as error:
            if error.status != 404:
                raise

    async def _created(self, ids: list[str]) -> Iterable[bool]:
        async with prime_call("report on new sandboxes", self.call_timeout):
            reply = await self.sdk.get_sandbox_statuses(ids)
        pending = {each.sandbox_id for each in reply.statuses if each.status in ("PENDING", "PROVISIONING")}
        return [sandbox_id not in pending for sandbox_id in ids]

    async def _completed(self, jobs: list[BackgroundJob]) -> Iterable[bool]:
        async with prime_call("report on jobs", self.call_timeout):
            return [status.completed for status in await self.sdk.get_background_job_statuses(jobs)]


class Leases:
    """Opens the client for the first sandbox, and closes it after the last."""

    def __init__(self, call_timeout: float, poll_interval: float) -> None:
        self._arguments = call_timeout, poll_interval
        self._client: Client | None = None
        self._holders = 0

    def take(self) -> Client:
        self._client = self._client or Client(*self._arguments)
        self._holders += 1
        return self._client

    async def give_back(self) -> None:
        self._holders -= 1
        if not self._holders and (client := self._client):
            self._client = None
            await client.aclose()
