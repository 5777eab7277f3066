"""Two indexes that keep the cost of a request flat, however many workers and requests there are."""

from .state import Request, Worker


class ByLoad:
    """The workers that take shared work. Remove a worker before its load changes."""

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


class ByDeadline:
    """Requests by the tenth of a second in which they expire. Remove a request before its deadline changes."""

    def __init__(self) -> None:
        self._requests: dict[int, dict[Request, None]] = {}

    def add(self, request: Request) -> None:
        self._requests.setdefault(int(request.deadline * 10), {})[request] = None

    def remove(self, request: Request) -> None:
        tenth = int(request.deadline * 10)
        peers = self._requests[tenth]
        del peers[request]
        if not peers:
            del self._requests[tenth]

    def expired(self, now: float) -> list[Request]:
        current = int(now * 10)
        return [request for tenth, peers in self._requests.items() if tenth < current for request in peers]
