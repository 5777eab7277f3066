"""Runs the suspects in workers' deaths on extra workers, apart from the shared pool and beyond its maximum.

Each extra worker fills one lane, and exits when it is empty. Several suspects are dealt out over the search lanes,
beside whatever runs there, so each death narrows them to a quarter and none waits for another to finish. A single
suspect gets a solo lane to itself.
"""

import itertools
from collections.abc import Callable

from .events import PoolCommand
from .placement import Placement
from .state import Request, Worker, WorkerState

SEARCH_LANES, SOLO_LANES = 4, 4
EXTRA_WORKERS = SEARCH_LANES + SOLO_LANES
MAX_WAIT = 15.0  # Seconds that a suspect waits for an extra worker, which a full cluster may never start.


class Isolation:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._workers: dict[int, Worker] = {}  # By lane.
        self._search_lanes = itertools.cycle(range(SEARCH_LANES))

    def add(self, suspects: list[Request], now: float) -> None:
        for request in suspects:
            lane = next(self._search_lanes) if len(suspects) > 1 else None
            wait = min(MAX_WAIT, self._placement.seconds_left(request, now) / 4)
            self._placement.add_suspect(request, lane, now + wait)

    def reconcile(
        self, generation: int, spawn: Callable[[], Worker | None], now: float, out: list[PoolCommand]
    ) -> None:
        """Dispatch the waiting suspects, and start and drain extra workers for them."""
        placement = self._placement
        for lane, worker in list(self._workers.items()):
            if worker.id not in placement.workers or worker.state not in (WorkerState.STARTING, WorkerState.READY):
                del self._workers[lane]
            elif worker.unfit or worker.generation != generation:
                placement.drain(self._workers.pop(lane), now, out)

        solo_lanes = range(SEARCH_LANES, EXTRA_WORKERS)
        free = [lane for lane in solo_lanes if lane not in self._workers or not self._workers[lane].load]
        free.sort(key=lambda lane: self._workers[lane].state is WorkerState.READY if lane in self._workers else -1)
        awaited, homeless = set(), []
        for request, (lane, give_up_at) in list(placement.suspects.items()):
            if lane is None and free:
                lane = free.pop()
            elif lane is None and not request.crash:  # It may be innocent, so it must not wait for others to finish.
                lane = next(self._search_lanes)
                placement.suspects[request] = lane, give_up_at
            if lane is not None and lane not in self._workers and (worker := spawn()):
                worker.extra = worker.exclusive = True
                self._workers[lane] = worker
            worker = None if lane is None else self._workers.get(lane)
            if worker and self._has_room(worker, request):
                placement.withdraw(request)
                placement.dispatch(request, worker, out)
            elif lane is None and placement.limits.max_workers:  # It has crashed a worker, so it waits its turn.
                placement.suspects[request] = None, now + MAX_WAIT
            elif now < give_up_at and placement.limits.max_workers:
                awaited.add(lane)
            else:
                placement.withdraw(request)
                homeless.append(request)
        self._return_to_pool(homeless)
        for lane, worker in list(self._workers.items()):
            if not worker.load and lane not in awaited:
                placement.drain(self._workers.pop(lane), now, out)

    def _has_room(self, worker: Worker, request: Request) -> bool:
        fits = not worker.load or worker.load + request.slots <= self._placement.limits.max_slots
        return worker.state is WorkerState.READY and fits

    def _return_to_pool(self, suspects: list[Request]) -> None:
        """With no extra worker, only deaths that name no single request are worth emptying a shared worker for."""
        searched = []
        for request in suspects:
            if request.unexplained_deaths >= 2 or (request.strikes >= 2 and not request.crash):
                searched.append(request)
            else:
                self._placement.queue.push_front(request)
        half = (len(searched) + 1) // 2
        for batch in filter(None, (searched[:half], searched[half:])):
            self._placement.add_batch(batch)
