"""A worker's side of the permits that the broker grants."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable

from ...protocol import link
from ...protocol.errors import Failure
from ...protocol.trace import Phase
from ...runtimes.manager import asked_permits


class WorkerPermits:
    """A worker that is `stopped` cleans up without waiting for a grant, as the broker may be gone."""

    def __init__(self, send: Callable[[link.Report], None], stopped: "asyncio.Future[str | None]") -> None:
        self._send, self._stopped = send, stopped
        self._grants: dict[int, asyncio.Future[link.Grant]] = {}
        self._numbers = itertools.count()

    def ask(
        self, action: link.Limited | link.Quota | link.EngineChoice, holding: tuple[int, ...] = ()
    ) -> tuple[int, "asyncio.Future[link.Grant]"]:
        """The permit's number, and its grant. Await that only through a shield. Always `release` the permit."""
        permit = next(self._numbers)
        granted = self._grants[permit] = asyncio.get_running_loop().create_future()
        self._send(link.Acquire(permit, action, holding))
        return permit, granted

    def release(self, permit: int) -> None:
        del self._grants[permit]
        self._send(link.Release(permit))

    def on_grant(self, grant: link.Grant) -> None:
        if grant.permit in self._grants:
            self._grants[grant.permit].set_result(grant)

    @contextlib.asynccontextmanager
    async def gate(self, action: link.Limited | link.Quota) -> AsyncIterator[None]:
        opens = action is link.Limited.OPEN
        holding = tuple(self._grants.keys() & asked_permits.get()) if opens else ()
        permit, granted = self.ask(action, holding)
        if opens:
            asked_permits.set((*holding, permit))
        try:
            await asyncio.wait((granted, self._stopped), return_when=asyncio.FIRST_COMPLETED)
            if granted.done() and (refusal := granted.result().refusal):
                raise Failure(refusal, phase=Phase.SANDBOX, code="sandbox_start", retryable=True)
            yield
        finally:
            self.release(permit)
