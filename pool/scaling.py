"""The target number of workers for an environment, and the backoff in a crash loop."""

import math

from .state import Limits, Request, Worker

GROW_AT = 0.9
LAGGING = 0.2  # Seconds that event loops run late, on average, when a pool lacks CPU.
LAG_COOLDOWN = 3.0  # Time for a new worker to show its effect.
HOLD_SECONDS = 2.0  # The longest that work waits for starting workers, when a ready worker could take it.

LOOP_AFTER = 3  # Crashes in a row.
GIVE_UP_AFTER = 8
CULPRITS_TOLERATED = 32  # In a row. One bad task can have this many requests, beside others that take long to finish.
STABLE_SECONDS = 5.0
MAX_BACKOFF = 30.0


class WorkerTarget:
    """The number of workers wanted. It rises at once, and falls to the peak of the last `shrink_after` seconds."""

    def __init__(self, limits: Limits) -> None:
        self.workers = 0
        self.grows_at = 0.0  # The demand, in slots, that raises the target. A request needs only this comparison.
        self._limits = limits
        self._quiet_since: float | None = None
        self._quiet_peak = 0
        self._lagged_at = -math.inf

    def update(self, demand: int, set_aside: int, joined: int, ready: list[Worker], now: float) -> None:
        """`set_aside` workers cannot take shared work, and `joined` workers were not spawned by this pool."""
        limits = self._limits
        per_worker = GROW_AT * limits.slots
        wanted = math.floor(demand / per_worker + 1e-9) + 1 + set_aside - joined
        if ready and demand > len(ready) and sum(worker.lag for worker in ready) / len(ready) > LAGGING:
            settled = now - self._lagged_at >= LAG_COOLDOWN and len(ready) - joined >= self.workers
            wanted = max(wanted, self.workers + settled)
            self._lagged_at = now if settled else self._lagged_at
        if not demand:
            wanted = 0
        wanted = max(limits.min_workers, min(limits.max_workers, wanted))

        if wanted >= self.workers:
            self.workers, self._quiet_since = wanted, None
        elif self._quiet_since is None:
            self._quiet_since, self._quiet_peak = now, wanted
        else:
            self._quiet_peak = max(self._quiet_peak, wanted)
            if now - self._quiet_since >= limits.shrink_after:
                self.workers, self._quiet_since = self._quiet_peak, None
        at_most = self.workers >= limits.max_workers
        self.grows_at = math.inf if at_most else (self.workers + joined) * per_worker - 1e-9


class Crashes:
    """Counts consecutive worker deaths, until a newer worker finishes a request or lasts STABLE_SECONDS."""

    def __init__(self) -> None:
        self.count = 0
        self.cause = ""
        self.last_at = -math.inf
        self.retry_at = -math.inf
        self.worked_at = -math.inf  # When a worker last finished a request.
        self.culprits = 0  # Requests that have failed for killing workers, with no other work finished meanwhile.

    @property
    def looping(self) -> bool:
        return self.count >= LOOP_AFTER

    def add(self, cause: str, now: float) -> None:
        self.count += 1
        self.cause = cause
        self.last_at = now
        if self.looping:
            self.retry_at = now + min(MAX_BACKOFF, 0.5 * 2 ** min(self.count - LOOP_AFTER, 10))

    def add_culprit(self, request: Request, cause: str, now: float) -> None:
        """A request failed for killing workers. Blame the environment if nothing has finished since its first kill."""
        if self.worked_at >= request.first_death_at:
            self.culprits = 0
            return
        self.culprits += 1
        if not request.crash or self.culprits > CULPRITS_TOLERATED:
            self.add(cause, now)
            self.last_at = request.first_death_at  # It died on an extra worker, so no newer shared one may start.

    def clear(self) -> None:
        self.count = 0
        self.retry_at = -math.inf
