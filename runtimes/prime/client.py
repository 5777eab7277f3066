"""Calls to Prime's service. A worker's sandboxes share one SDK client, so that their polls go in batches."""

import asyncio
import errno
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

import structlog
from prime_sandboxes import (
    AsyncSandboxClient,
    BackgroundJob,
    CommandResponse,
    CommandTimeoutError,
    PaymentRequiredError,
    SandboxCheckpoint,
    SandboxDiskFullError,
    SandboxNotRunningError,
    UnauthorizedError,
)
from prime_tunnel.exceptions import TunnelAuthError

from ...protocol.errors import Failure
from ...system.tasks import BackgroundTasks
from ..errors import SandboxError, SandboxGone
from ..guest import SandboxTasks

BATCH = 100  # the most that the service takes

Item = TypeVar("Item")
log = structlog.get_logger()
TRANSFER_TIMEOUT = 900
RETRY_PAUSES = (0.2, 1, 5, 15)


class PrimeError(SandboxError):
    def __init__(self, cause: str, status: int | None = None) -> None:
        # A 4xx means that the request was understood and turned down, so that it changed nothing.
        self.refused = status is not None and 400 <= status < 500
        self.status = status
        super().__init__(cause, retryable=not self.refused or status in (408, 409, 429))


@asynccontextmanager
async def prime_call(what: str, timeout: float) -> AsyncIterator[None]:
    """Put a deadline on SDK calls, which have none, and raise their errors as SandboxError."""
    # The SDK's errors are not chained: some quote the command, which may hold an agent's secret.
    deadline = asyncio.timeout(timeout)
    try:
        async with deadline:
            yield
    except Failure:
        raise
    except SandboxNotRunningError as error:
        reason = f"it is {error.status} ({error.error_type})" if error.command else error
        retryable = error.error_type != "IMAGE_PULL_FAILED"
        raise SandboxGone(f"Prime could not {what}: {reason}", retryable=retryable) from None
    except Exception as error:
        if deadline.expired() or isinstance(error, CommandTimeoutError):
            raise PrimeError(f"Prime did not {what} within {timeout:g} s") from None
        raise PrimeError(f"Prime could not {what}: {str(error)[:500] or repr(error)}", _status(error)) from None


def _status(error: Exception) -> int | None:
    if isinstance(error, UnauthorizedError | TunnelAuthError):
        return 401
    if isinstance(error, PaymentRequiredError):
        return 402
    found = re.search(r"\bHTTP (\d{3})\b", str(error))  # The SDK keeps the status only in the text.
    return int(found[1]) if found else None


class Poller(Generic[Item]):
    """Asks about everything awaited, on one clock. The SDK joins only the polls that fall within 25 ms."""

    def __init__(self, finished: Callable[[list[Item]], Awaitable[Iterable[bool]]], interval: float) -> None:
        self._finished = finished
        self._interval = interval
        self._waiting: dict[asyncio.Event, Item] = {}
        self.polling = BackgroundTasks()

    async def wait(self, item: Item, wake: asyncio.Event) -> None:
        """Return when `wake` is set, or the item is worth a look of its own: it has finished, or its batch failed."""
        self._waiting[wake] = item
        if all(task.done() for task in self.polling):
            self.polling.start(self._poll())
        try:
            await wake.wait()
        finally:
            del self._waiting[wake]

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


class PrimeClient:
    def __init__(self, call_timeout: float, poll_interval: float) -> None:
        self.sdk = AsyncSandboxClient()
        self.call_timeout = call_timeout
        self.creations = Poller(self._created, poll_interval)
        self.jobs = Poller(self._completed, poll_interval)

    async def aclose(self) -> None:
        await self.creations.polling.aclose()
        await self.jobs.polling.aclose()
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
        await self._unless_missing(f"delete sandbox {sandbox_id}", self.sdk.delete(sandbox_id))

    async def find_checkpoint(self, checkpoint: str) -> SandboxCheckpoint | None:
        """None unless a sandbox can start from it."""
        found = await self._unless_missing(f"describe checkpoint {checkpoint}", self.sdk.get_checkpoint(checkpoint))
        return found if found and found.state == "DURABLE" else None

    async def checkpoints_of(self, sandbox_id: str) -> list[str]:
        found = await self._unless_missing("list checkpoints", self.sdk.list_checkpoints(sandbox_id))
        return [checkpoint.id for checkpoint in found or ()]

    async def delete_checkpoint(self, checkpoint: str) -> None:
        await self._unless_missing(f"delete checkpoint {checkpoint}", self.sdk.delete_checkpoint(checkpoint))

    async def _unless_missing(self, what: str, call: Awaitable[Item]) -> Item | None:
        try:
            async with prime_call(what, self.call_timeout):
                return await call
        except PrimeError as error:
            if error.status != 404:
                raise
            return None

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
        self._client: PrimeClient | None = None
        self._holders = 0

    def take(self) -> PrimeClient:
        self._client = self._client or PrimeClient(*self._arguments)
        self._holders += 1
        return self._client

    async def give_back(self) -> None:
        self._holders -= 1
        if not self._holders and (client := self._client):
            self._client = None
            await client.aclose()


@dataclass(frozen=True, slots=True)
class Machine:
    """The calls that reach into one running virtual machine."""

    client: PrimeClient
    id: str
    tasks: SandboxTasks

    async def execute(self, what: str, script: str) -> CommandResponse:
        """Run a short script that is safe to repeat. The SDK does not retry an exec, not even after a 429."""
        pauses = iter(RETRY_PAUSES)
        timeout = self.client.call_timeout
        async with prime_call(what, timeout):
            while True:
                try:
                    async with prime_call(what, timeout):
                        reply = await self.client.sdk.execute_command(self.id, script, "/", timeout=int(timeout) + 1)
                    if not 0 <= reply.exit_code <= 128:  # Model code runs beside it, as root.
                        raise PrimeError(f"Prime could not {what}: something in the sandbox killed the attempt")
                    return reply
                except PrimeError as error:
                    if not error.retryable or (pause := next(pauses, None)) is None:
                        raise
                await asyncio.sleep(pause)

    async def upload(self, path: str, data: bytes) -> None:
        async with prime_call(f"take {path}", TRANSFER_TIMEOUT):
            try:
                await self.client.sdk.upload_bytes(self.id, path, data, "file", timeout=TRANSFER_TIMEOUT)
                return
            except SandboxDiskFullError:
                pass
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)

    async def download(self, path: str, destination: str) -> None:
        async with prime_call(f"send {path}", TRANSFER_TIMEOUT):
            await self.client.sdk.download_file(self.id, path, destination, timeout=TRANSFER_TIMEOUT)

    async def confirm_egress(self, allowed: list[str], generation: int = 0) -> None:
        """Return only once the service says that the allow-list is in force."""
        async with prime_call("apply the egress policy", self.client.call_timeout):
            pause = 0.1
            while True:
                state = await self.client.sdk.get_network(self.id)
                if state.applied and state.applied_generation >= generation:
                    break
                await asyncio.sleep(pause)
                pause = min(pause * 2, 3)
        # The service may spell an entry its own way, so only a missing or a longer list is certainly wrong.
        if state.policy.allowlist is None or len(state.policy.allowlist) > len(allowed):
            raise PrimeError(f"Prime applied the allow-list {state.policy.allowlist} in place of {allowed}")
