"""Limits on creating and deleting sandboxes that hold across all workers."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

Permit = tuple[str, int]  # A worker, and its number for the permit.


class Permits:
    """Grants in order of asking, with at most `concurrency` out, and at most `rate` a second."""

    def __init__(self, concurrency: int, rate: float | None, grant: Callable[[str, int], None]) -> None:
        self._concurrency = concurrency
        self._spacing = 1 / rate if rate else 0.0
        self._grant = grant
        self._waiting: OrderedDict[Permit, None] = OrderedDict()
        self._held: set[Permit] = set()
        self._resting = False

    def acquire(self, worker: str, number: int) -> None:
        self._waiting[worker, number] = None
        self._grant_next()

    def release(self, worker: str, number: int) -> None:
        self._waiting.pop((worker, number), None)
        self._held.discard((worker, number))
        self._grant_next()

    def release_all(self, worker: str) -> None:
        for permit in [permit for permit in (*self._waiting, *self._held) if permit[0] == worker]:
            self.release(*permit)

    def _grant_next(self) -> None:
        while self._waiting and len(self._held) < self._concurrency and not self._resting:
            permit, _ = self._waiting.popitem(last=False)
            self._held.add(permit)
            self._grant(*permit)
            if self._spacing:
                self._resting = True
                asyncio.get_running_loop().call_later(self._spacing, self._wake)

    def _wake(self) -> None:
        self._resting = False
        self._grant_next()
