"""Clocks that can be stopped, for time limits that a pause or a wait must not count against."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

_RECHECK = (0.05, 1.0)  # Seconds between looks at a clock: at least while it is stopped, and at most.


class Clock:
    """Monotonic seconds. It stands still while it is stopped, or while its parent stands still."""

    __slots__ = ("_behind", "_parent", "_stopped_at", "_stops")

    def __init__(self, parent: "Clock | None" = None) -> None:
        self._parent = parent
        self._behind = self._stopped_at = 0.0
        self._stops = 0

    def now(self) -> float:
        if self._stops:
            return self._stopped_at
        return (self._parent.now() if self._parent else time.monotonic()) - self._behind

    def stop(self) -> None:
        """Each call needs a `start` of its own."""
        self._stopped_at = self.now()
        self._stops += 1

    def start(self) -> None:
        self._stops -= 1
        self._behind += self.now() - self._stopped_at

    @contextmanager
    def stopped(self) -> Iterator[None]:
        self.stop()
        try:
            yield
        finally:
            self.start()

    def skip_to(self, when: float) -> None:
        """Set the clock forward, unless it is later already."""
        ahead = max(0.0, when - self.now())
        self._behind -= ahead
        self._stopped_at += ahead

    def wait_for(self, when: float) -> float:
        """The real seconds to wait before looking again whether it is `when`. 0 if it is."""
        left = when - self.now()
        if left <= 0.001:  # Event loops round their timers to milliseconds.
            return 0.0
        return _RECHECK[0] if left < _RECHECK[0] and self._stands_still() else left

    def timeout(self, seconds: float | None) -> "ClockTimeout":
        return ClockTimeout(self, None if seconds is None else self.now() + seconds)

    def timeout_at(self, when: float | None) -> "ClockTimeout":
        return ClockTimeout(self, when)

    def _stands_still(self) -> bool:
        return self._stops > 0 or (self._parent is not None and self._parent._stands_still())


class ClockTimeout:
    """`asyncio.timeout_at`, on a Clock."""

    __slots__ = ("_clock", "_timeout", "_timer", "_when")

    def __init__(self, clock: Clock, when: float | None) -> None:
        self._clock, self._when = clock, when
        self._timeout = asyncio.Timeout(None)
        self._timer: asyncio.TimerHandle | None = None

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._check()
        return self

    async def __aexit__(self, *raised: Any) -> None:
        self.disarm()
        await self._timeout.__aexit__(*raised)

    def expired(self) -> bool:
        return self._timeout.expired()

    def disarm(self) -> None:
        self._when = None
        if self._timer:
            self._timer.cancel()

    def _check(self) -> None:
        if self._when is None:
            return
        if wait := self._clock.wait_for(self._when):
            self._timer = asyncio.get_running_loop().call_later(min(wait, _RECHECK[1]), self._check)
        else:
            self._timeout.reschedule(0)
