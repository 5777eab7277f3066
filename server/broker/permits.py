"""Limits that hold across all workers, on sandboxes and on declared quotas, and the load of each engine."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable

from ...protocol import link
from ...runtimes.settings import RuntimeSettings

Permit = tuple[str, int]  # A worker, and its number for the permit.
SendOrder = Callable[[str, link.Grant], None]

_UNLIMITED = 2**62


class PermitDesk:
    def __init__(self, limits: RuntimeSettings, send: SendOrder) -> None:
        self._send = send
        self._sandboxes = {
            link.Limited.CREATE: Permits(limits.create_concurrency, limits.create_rate, send),
            link.Limited.DELETE: Permits(limits.delete_concurrency, limits.delete_rate, send),
            link.Limited.OPEN: Permits(limits.max_open or _UNLIMITED, None, send),
        }
        self._quotas: dict[str, Permits] = {}
        self._engine_slots: Counter[str] = Counter()
        self._asked: dict[Permit, Permits | tuple[str, int]] = {}  # Where each counts: for an engine, with its slots.

    def acquire(self, worker: str, wish: link.Acquire) -> None:
        permit, action = (worker, wish.permit), wish.action
        if isinstance(action, link.EngineChoice):
            engine = min(action.engines, key=self._engine_slots.__getitem__)
            self._engine_slots[engine] += action.slots
            self._asked[permit] = engine, action.slots
            self._send(worker, link.Grant(wish.permit, engine=engine))
        else:
            permits = self._quota(action) if isinstance(action, link.Quota) else self._sandboxes[action]
            self._asked[permit] = permits
            permits.acquire(permit, {(worker, number) for number in wish.holding})

    def release(self, worker: str, number: int) -> None:
        self._release([(worker, number)])

    def release_all(self, worker: str) -> None:
        self._release([permit for permit in self._asked if permit[0] == worker])

    def _release(self, released: list[Permit]) -> None:
        by_limit: dict[Permits, list[Permit]] = {}  # Together, so that none is granted to a worker that has died.
        for permit in released:
            if isinstance(counted := self._asked.pop(permit, None), tuple):
                self._engine_slots -= Counter({counted[0]: counted[1]})
            elif counted:
                by_limit.setdefault(counted, []).append(permit)
        for permits, each in by_limit.items():
            permits.release(each)

    def _quota(self, quota: link.Quota) -> "Permits":
        if quota.name not in self._quotas:
            self._quotas = {name: permits for name, permits in self._quotas.items() if permits.in_use}
            self._quotas[quota.name] = Permits(_UNLIMITED, None, self._send)
        # The newest numbers hold, so that a reload or a new request can change them.
        self._quotas[quota.name].set_limits(quota.concurrency or _UNLIMITED, quota.rate)
        return self._quotas[quota.name]


class Permits:
    """Grants in order of asking, with at most `concurrency` out, and at most `rate` a second.

    A rollout may ask for a sandbox while it holds another. Such a nested wish goes first, and once one has been seen,
    permits are kept back for it. Otherwise every holder could wait for the others.
    """

    def __init__(self, concurrency: int, rate: float | None, send: SendOrder) -> None:
        self.set_limits(concurrency, rate)
        self._send = send
        self._waiting: OrderedDict[Permit, None] = OrderedDict()
        self._nested: dict[Permit, set[Permit]] = {}  # With the permits that each asker holds.
        self._deepest = 0  # The most permits that an asker has held.
        self._held: set[Permit] = set()
        self._resting = False

    @property
    def in_use(self) -> bool:
        return bool(self._held or self._waiting or self._resting)

    def set_limits(self, concurrency: int, rate: float | None) -> None:
        self._concurrency = concurrency
        self._spacing = 1 / rate if rate else 0.0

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
