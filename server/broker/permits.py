"""Limits on sandboxes that hold across all workers: how many are open, and how fast they are created and deleted."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

from ...protocol import link
from ...runtimes.settings import RuntimeSettings

Permit = tuple[str, int]  # A worker, and its number for the permit.
SendOrder = Callable[[str, link.Grant], None]


class SandboxPermits:
    def __init__(self, limits: RuntimeSettings, send: SendOrder) -> None:
        self._kinds = {
            link.Limited.CREATE: Permits(limits.create_concurrency, limits.create_rate, send),
            link.Limited.DELETE: Permits(limits.delete_concurrency, limits.delete_rate, send),
            link.Limited.OPEN: Permits(limits.max_open or 2**62, None, send),
        }

    def acquire(self, worker: str, wish: link.Acquire) -> None:
        self._kinds[wish.action].acquire((worker, wish.permit), {(worker, number) for number in wish.holding})

    def release(self, worker: str, number: int) -> None:
        for permits in self._kinds.values():
            permits.release([(worker, number)])

    def release_all(self, worker: str) -> None:
        for permits in self._kinds.values():
            permits.release([permit for permit in permits.known() if permit[0] == worker])


class Permits:
    """Grants in order of asking, with at most `concurrency` out, and at most `rate` a second.

    A rollout may ask for a sandbox while it holds another. Such a nested wish goes first, and once one has been seen,
    permits are kept back for it. Otherwise every holder could wait for the others.
    """

    def __init__(self, concurrency: int, rate: float | None, send: SendOrder) -> None:
        self._concurrency = concurrency
        self._spacing = 1 / rate if rate else 0.0
        self._send = send
        self._waiting: OrderedDict[Permit, None] = OrderedDict()
        self._nested: dict[Permit, set[Permit]] = {}  # With the permits that each asker holds.
        self._deepest = 0  # The most permits that an asker has held.
        self._held: set[Permit] = set()
        self._resting = False

    def known(self) -> list[Permit]:
        return [*self._waiting, *self._nested, *self._held]

    def acquire(self, permit: Permit, holding: set[Permit]) -> None:
        if holding := holding & self._held:
            self._nested[permit] = holding
            self._deepest = min(max(self._deepest, len(holding)), self._concurrency - 1)
        else:
            self._waiting[permit] = None
        self._grant_next()

    def release(self, permits: list[Permit]) -> None:
        for permit in permits:
            self._waiting.pop(permit, None)
            self._nested.pop(permit, None)
            self._held.discard(permit)
        self._grant_next()

    def _grant_next(self) -> None:
        while not self._resting and (permit := self._take_next()):
            self._held.add(permit)
            self._send(permit[0], link.Grant(permit[1]))
            if self._spacing:
                self._resting = True
                asyncio.get_running_loop().call_later(self._spacing, self._wake)

    def _take_next(self) -> Permit | None:
        room = self._concurrency - len(self._held)
        if not self._nested:
            return self._waiting.popitem(last=False)[0] if self._waiting and room > self._deepest else None
        permit = max(self._nested, key=lambda each: len(self._nested[each]))
        all_wait = self._held <= set().union(*self._nested.values())
        if room > (0 if all_wait else max(0, self._deepest - len(self._nested[permit]))):
            del self._nested[permit]
            return permit
        if all_wait:
            (worker, number), _ = self._nested.popitem()
            cause = f"all {self._concurrency} open sandboxes are held by rollouts that wait for another"
            self._send(worker, link.Grant(number, f"{cause}. Raise --max-sandboxes."))
        return None

    def _wake(self) -> None:
        self._resting = False
        self._grant_next()
