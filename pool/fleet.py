"""One environment's pool: brings its workers to the number and the code that are wanted."""

from collections.abc import Iterator

from .events import Command, Spawn
from .placement import Placement
from .scaling import HOLD_SECONDS, STABLE_SECONDS, Crashes, Target
from .state import Limits, Worker, WorkerState

STARTING, READY = WorkerState.STARTING, WorkerState.READY


class Fleet:
    def __init__(self, env: str, limits: Limits, attempts: Iterator[int], worker_numbers: Iterator[int]) -> None:
        self.env = env
        self.limits = limits
        self.placement = Placement(limits, attempts)
        self.workers = self.placement.workers
        self.target = Target(limits)
        self.crashes = Crashes()
        self.generation = 0
        self._worker_numbers = worker_numbers
        self._growth: list[Worker] = []  # Starting workers that enlarge the pool, and replace no other worker.
        self._growth_began = 0.0

    def ready_workers(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.state is READY]

    def problem(self, now: float) -> str | None:
        """Why the environment is not ready, if it is not."""
        ready = self.ready_workers()
        if self.crashes.looping and not any(now - worker.since >= STABLE_SECONDS for worker in ready):
            return f"workers of {self.env} are in a crash loop; the last one {self.crashes.cause}"
        return None if ready else f"{self.env} has no ready worker yet"

    def reconcile(self, now: float, out: list[Command]) -> None:
        placement, workers = self.placement, list(self.workers.values())
        ready, wanted_before = self.ready_workers(), self.target.workers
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

        own = [worker for worker in workers if worker.generation is not None]
        active = [worker for worker in own if worker.state in (STARTING, READY)]
        active.sort(key=lambda worker: (worker.state is READY, worker.load))  # The cheapest to lose come first.
        current = [worker for worker in active if worker.generation == self.generation]
        outdated = [worker for worker in active if worker.generation != self.generation]
        # Old code keeps serving until new code is ready in its place.
        not_replaced = max(0, wanted - sum(worker.state is READY for worker in current))
        for worker in [*_surplus(current, wanted), *_surplus(outdated, not_replaced)]:
            placement.drain(worker, now, out)

        # Draining workers do not count towards the target, so they need a bound of their own.
        room = 3 * self.limits.max_workers - len(own) if now >= self.crashes.retry_at else 0
        started = [self._spawn(now, out) for _ in range(min(wanted - len(current), room))]
        self._await_growth(started[: max(0, wanted - wanted_before)], now)
        placement.place(now, out)

    def _spawn(self, now: float, out: list[Command]) -> Worker:
        worker = Worker(f"w{next(self._worker_numbers)}", self.env, self.generation, since=now)
        self.workers[worker.id] = worker
        out.append(Spawn(worker.id, self.env, self.generation))
        return worker

    def _await_growth(self, added: list[Worker], now: float) -> None:
        """Hold back a share of the work for each added worker, or the first ready worker would take a whole burst."""
        starting = [worker for worker in self._growth if worker.state is STARTING and worker.id in self.workers]
        if not starting:  # One slow worker shows that the next will be slow too, so the wait does not begin again.
            self._growth_began = now
        self._growth = starting + added
        worthwhile = now - self._growth_began < HOLD_SECONDS and not self.crashes.count
        self.placement.awaited = max(0, len(self._growth) - len(self.placement.batches)) if worthwhile else 0


def _surplus(workers: list[Worker], keep: int) -> list[Worker]:
    return workers[: max(0, len(workers) - keep)]
