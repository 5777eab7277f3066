"""Assigns one environment's requests to its workers.

Most requests share workers: they go from the fair queue to the least busy worker. Two kinds need an empty worker,
and wait outside the queue as batches: a group larger than `max_slots`, and suspects for which no extra worker starts.
A busy worker is reserved for each waiting batch, so that batches and shared work do not starve each other.
"""

from collections.abc import Callable, Iterator

from .events import Dispatch, PoolCommand, Retire
from .queue import FairQueue
from .scaling import HOLD_SECONDS
from .state import Limits, Request, Worker, WorkerState

SecondsLeft = Callable[[Request, float], float]  # Until a request's deadline, at a given time.


class _ByLoad:
    """Finds the least busy worker in constant time. Discard a worker before its load changes."""

    def __init__(self) -> None:
        self._workers: dict[int, dict[Worker, None]] = {}
        self._loads = 0  # Bit n is set while some worker has n slots in use.

    def add(self, worker: Worker) -> None:
        peers = self._workers.get(worker.load)
        if peers is None:
            self._workers[worker.load] = {worker: None}
            self._loads |= 1 << worker.load
        else:
            peers[worker] = None

    def discard(self, worker: Worker) -> bool:
        peers = self._workers.get(worker.load)
        if peers is None or worker not in peers:
            return False
        del peers[worker]
        if not peers:
            del self._workers[worker.load]
            self._loads ^= 1 << worker.load
        return True

    def least_busy(self) -> Worker | None:
        if not self._loads:
            return None
        lowest = (self._loads & -self._loads).bit_length() - 1
        return next(iter(self._workers[lowest]))


class Placement:
    def __init__(self, limits: Limits, attempts: Iterator[int], seconds_left: SecondsLeft) -> None:
        self.limits = limits
        self.seconds_left = seconds_left
        self.workers: dict[str, Worker] = {}
        self.queue = FairQueue()
        self.batches: list[list[Request]] = []
        # Those that wait for an extra worker, each with its search lane, if any, and the time when it stops waiting.
        self.suspects: dict[Request, tuple[int | None, float]] = {}
        self.running = 0
        self.awaited = 0  # Starting workers whose share of the work is held back in the queue.
        self._batched: dict[Request, list[Request]] = {}
        self._batched_slots = 0  # Of suspects too.
        self._open = _ByLoad()  # The workers that take shared work.
        self._reserved: list[Worker] = []
        self._attempts = attempts

    @property
    def queued(self) -> int:
        return self.queue.slots + self._batched_slots

    def waiting(self) -> list[Request]:
        return [*self.suspects, *self._batched, *self.queue]

    def start_at_once(self, request: Request, out: list[PoolCommand]) -> bool:
        """Dispatch a request without queueing it, if the queue is empty and a worker has room."""
        if self.queue.slots or self.awaited:
            return False
        worker = self._open.least_busy()
        if worker is None or worker.load + request.slots > self.limits.max_slots:
            return False
        self.dispatch(request, worker, out)
        return True

    def add_batch(self, batch: list[Request]) -> None:
        self.batches.append(batch)
        for request in batch:
            self._batched[request] = batch
            self._batched_slots += request.slots

    def add_suspect(self, request: Request, lane: int | None, give_up_at: float) -> None:
        self.suspects[request] = lane, give_up_at
        self._batched_slots += request.slots

    def withdraw(self, request: Request) -> None:
        if self.suspects.pop(request, None):
            self._batched_slots -= request.slots
            return
        batch = self._batched.pop(request, None)
        if batch is None:
            self.queue.remove(request)
            return
        self._batched_slots -= request.slots
        batch.remove(request)
        if not batch:
            self.batches.remove(batch)

    def place(self, now: float, out: list[PoolCommand]) -> None:
        """Dispatch waiting requests until the next one has to wait."""
        if self.batches or self._reserved:
            self._place_batches(out)
        while self.queue.slots and (request := self.queue.peek()) is not None:
            if request.slots > self.limits.max_slots:
                if self.batches:
                    return
                self.queue.pop(request, now)
                self.add_batch([request])
                self._place_batches(out)
                continue
            worker = self._open.least_busy()
            # No request overtakes one that does not fit yet, or small requests would starve a large group.
            if worker is None or worker.load + request.slots > self.limits.max_slots:
                return
            # Hold back enough slots to bring the awaited workers level with this worker, unless a deadline is near.
            if self.queue.slots <= self.awaited * worker.load and self.seconds_left(request, now) > 2 * HOLD_SECONDS:
                return
            self.queue.pop(request, now)
            self.dispatch(request, worker, out)

    def release(self, worker: Worker, request: Request, held: int, now: float, out: list[PoolCommand]) -> None:
        """Free all but `held` of an attempt's slots, and forget the attempt if it holds none."""
        if held > 0 and not request.torn_down:
            held = min(held, request.held)
        elif request.ended:
            held = 0
            del worker.running[request.attempt]
        else:  # Keep one slot, so that the worker is not retired before it replies.
            held, request.torn_down = 1, True
        freed, request.held = request.held - held, held
        was_open = self._open.discard(worker)
        worker.load -= freed
        self.running -= freed
        if was_open:
            self._open.add(worker)
        elif not worker.load:
            if worker.state is WorkerState.DRAINING:
                self.drain(worker, now, out)
            elif worker.exclusive and not worker.extra:
                worker.exclusive = False
                if not worker.paused:
                    self._open.add(worker)

    def open(self, worker: Worker) -> None:
        """Give work to a worker that was starting, paused or draining."""
        worker.state, worker.paused = WorkerState.READY, False
        if not worker.exclusive:
            self._open.add(worker)

    def drain(self, worker: Worker, now: float, out: list[PoolCommand]) -> None:
        self._close(worker)
        if worker.load:
            worker.state = WorkerState.DRAINING
        else:
            worker.state, worker.since = WorkerState.STOPPING, now
            out.append(Retire(worker.id))

    def cordon(self, worker: Worker) -> None:
        """Stop dispatching to a worker that is about to die."""
        if worker.state in (WorkerState.READY, WorkerState.DRAINING):
            self._close(worker)
            worker.state, worker.unfit = WorkerState.DRAINING, True

    def remove(self, worker: Worker) -> None:
        self._close(worker)
        del self.workers[worker.id]
        self.running -= worker.load

    def _close(self, worker: Worker) -> None:
        if not self._open.discard(worker) and worker in self._reserved:
            self._reserved.remove(worker)

    def _place_batches(self, out: list[PoolCommand]) -> None:
        for worker in self._reserved:
            self._open.add(worker)
        self._reserved.clear()
        while self.batches and (worker := self._open.least_busy()) and not worker.load:
            self._open.discard(worker)
            worker.exclusive = True
            for request in list(self.batches[0]):
                self.withdraw(request)
                self.dispatch(request, worker, out)
        # Reserve at most half of the pool, so that shared work goes on.
        for _ in range(min(len(self.batches), max(1, len(self.workers) // 2))):
            if worker := self._open.least_busy():
                self._open.discard(worker)
                self._reserved.append(worker)

    def dispatch(self, request: Request, worker: Worker, out: list[PoolCommand]) -> None:
        was_open = self._open.discard(worker)
        request.worker = worker
        request.attempt = attempt = next(self._attempts)
        request.attempts += 1
        request.held = request.slots
        worker.running[attempt] = request
        worker.load += request.slots
        worker.served += request.slots
        self.running += request.slots
        out.append(Dispatch(worker.id, request, attempt))
        if self.limits.recycle_after and worker.served - request.slots < self.limits.recycle_after <= worker.served:
            worker.unfit = worker.paused = True  # The fleet's next reconcile drains the worker, or reopens it.
        elif was_open:
            self._open.add(worker)
