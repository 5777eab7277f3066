"""One environment's pool: starts and drains workers until the target number run the current code."""

from collections.abc import Iterator

from .blame import Blame
from .events import PoolCommand, Spawn
from .isolation import EXTRA_WORKERS, Isolation
from .placement import Placement, SecondsLeft
from .scaling import HOLD_SECONDS, STABLE_SECONDS, Crashes, WorkerTarget
from .state import Limits, Worker, WorkerState

STARTING, READY = WorkerState.STARTING, WorkerState.READY


class Fleet:
    def __init__(
        self,
        env: str,
        limits: Limits,
        attempts: Iterator[int],
        worker_numbers: Iterator[int],
        seconds_left: SecondsLeft,
    ) -> None:
        self.env = env
        self.limits = limits
        self.placement = Placement(limits, attempts, seconds_left)
        self.workers = self.placement.workers
        self.blame = Blame()
        self.isolation = Isolation(self.placement)
        self.target = WorkerTarget(limits)
        self.crashes = Crashes()
        self.generation = 0
        self._worker_numbers = worker_numbers
        self._growth: list[Worker] = []  # Starting workers that enlarge the pool, and replace no other worker.
        self._growth_began = 0.0

    def ready_workers(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.state is READY and not worker.extra]

    def problem(self, now: float) -> str | None:
        """The reason that the environment is not ready, or None if it is ready."""
        ready = self.ready_workers()
        if self.crashes.looping and not any(now - worker.since >= STABLE_SECONDS for worker in ready):
            return f"workers of {self.env} are in a crash loop; the last one {self.crashes.cause}"
        return None if ready else f"{self.env} has no ready worker yet"

    def reconcile(self, now: float, out: list[PoolCommand]) -> None:
        """Update the target, start and drain workers to meet it, and dispatch what can then start."""
        placement, wanted_before = self.placement, self.target.workers
        for worker in self.workers.values():
            if worker.unfit and worker.generation is None and worker.state is READY:
                placement.drain(worker, now, out)  # A joined worker gets no replacement to wait for.
        self.isolation.reconcile(self.generation, lambda: self._spawn_extra(now, out), now, out)
        ready = self.ready_workers()
        self.target.update(
            demand=placement.running + placement.queued,
            set_aside=len(placement.batches) + sum(worker.exclusive for worker in ready),
            joined=sum(worker.generation is None for worker in ready),
            ready=ready,
            now=now,
        )
        wanted = self.target.workers
        if any(self.crashes.last_at <= worker.since <= now - STABLE_SECONDS for worker in ready):
            self.crashes.clear()

        own = [worker for worker in self.workers.values() if worker.generation is not None and not worker.extra]
        own.sort(key=lambda worker: (worker.state is READY, not worker.paused, not worker.unfit, worker.load))
        current: list[Worker] = []  # In each of these lists, the cheapest workers to lose come first.
        stale: list[Worker] = []  # Outdated or unfit, and not yet draining.
        spare: list[Worker] = []  # Draining only because the pool shrank.
        for worker in own:
            fit = worker.generation == self.generation and not worker.unfit
            if worker.state in (STARTING, READY):
                (current if fit else stale).append(worker)
            elif fit and worker.state is WorkerState.DRAINING:
                spare.append(worker)

        while len(current) > wanted:
            placement.drain(current.pop(0), now, out)
        while len(current) < wanted and spare:
            current.append(spare.pop())
            placement.open(current[-1])
        started = self._spawn(wanted - len(current), own, now, out)
        if stale:
            # A worker that is about to exit makes room for one more replacement.
            exiting = sum(each.state is WorkerState.STOPPING and now - each.since < HOLD_SECONDS for each in own)
            self._drain_stale(stale, current, len(started) + exiting, now, out)
        self._await_growth(started[: max(0, wanted - wanted_before)], now)
        placement.place(now, out)

    def _spawn(self, missing: int, own: list[Worker], now: float, out: list[PoolCommand]) -> list[Worker]:
        if not missing or now < self.crashes.retry_at:
            return []
        # Draining workers do not count towards the target, so they need a bound of their own. One worker of each
        # older generation is exempt, so that a reload always has room for its first worker.
        older = {worker.generation for worker in own} - {self.generation}
        count = min(missing, 3 * self.limits.max_workers + len(older) - len(own))
        return [self._start_worker(now, out) for _ in range(count)]

    def _spawn_extra(self, now: float, out: list[PoolCommand]) -> Worker | None:
        full = sum(worker.extra for worker in self.workers.values()) >= EXTRA_WORKERS
        if full or not self.limits.max_workers or now < self.crashes.retry_at:
            return None
        return self._start_worker(now, out)

    def _start_worker(self, now: float, out: list[PoolCommand]) -> Worker:
        worker = Worker(f"w{next(self._worker_numbers)}", self.env, self.generation, now)
        self.workers[worker.id] = worker
        out.append(Spawn(worker.id, self.env, self.generation))
        return worker

    def _drain_stale(
        self, stale: list[Worker], current: list[Worker], coming: int, now: float, out: list[PoolCommand]
    ) -> None:
        """Drain the stale workers that can be spared. `coming` counts replacements that are not yet in `current`."""
        wanted, failing = self.target.workers, self.crashes.count > 0
        replacements_ready = 0 if failing else sum(worker.state is READY for worker in current)
        replacements = 0 if failing else min(wanted, len(current) + coming)
        kept, kept_ready = len(stale), sum(worker.state is READY for worker in stale)
        for worker in stale:
            last_ready = worker.state is READY and kept_ready + replacements_ready == 1
            # An outdated worker serves until its replacement is ready; an unfit one, until its replacement starts.
            if kept + (replacements if worker.unfit and not last_ready else replacements_ready) > wanted:
                kept, kept_ready = kept - 1, kept_ready - (worker.state is READY)
                self.placement.drain(worker, now, out)
            elif worker.paused and kept + replacements <= wanted:
                self.placement.open(worker)  # No replacement is coming, so serve past `recycle_after`.

    def _await_growth(self, added: list[Worker], now: float) -> None:
        """Hold back a share of the work for each added worker, or the first ready worker would take a whole burst."""
        starting = [worker for worker in self._growth if worker.state is STARTING and worker.id in self.workers]
        if not starting:  # Otherwise each further growth would extend the wait for slow workers.
            self._growth_began = now
        self._growth = starting + added
        worthwhile = now - self._growth_began < HOLD_SECONDS and not self.crashes.count
        self.placement.awaited = max(0, len(self._growth) - len(self.placement.batches)) if worthwhile else 0
