"""One environment's waiting requests: by priority, and within a priority fairly by slots among clients."""

import heapq
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from .state import Request

STARVATION_SECONDS = 30.0


@dataclass(slots=True, eq=False)
class _Lane:
    """One client's requests of one priority, oldest first."""

    client: Hashable
    priority: int
    served_at: float
    # A plain dict takes linear time to find its first key after many deletions from the front.
    requests: OrderedDict[Request, None] = field(default_factory=OrderedDict)
    slots: int = 0
    size: int = 0


class FairQueue:
    def __init__(self) -> None:
        self.slots = 0
        self.size = 0
        self._front: OrderedDict[Request, None] = OrderedDict()  # Retries, and requests rescued from starving.
        self._lanes: dict[tuple[Hashable, int], _Lane] = {}
        # (-priority, slots served, arrival, lane). A new lane starts from its priority's clock, so being
        # idle earns no credit.
        self._turns: list[tuple[int, int, int, _Lane]] = []
        self._clocks: dict[int, int] = {}
        self._arrivals = itertools.count()
        self._paused: set[Hashable] = set()

    def __iter__(self) -> Iterator[Request]:
        return itertools.chain(self._front, *(lane.requests for lane in self._lanes.values()))

    def push(self, request: Request, now: float) -> None:
        key = request.client, request.priority
        lane = self._lanes.get(key)
        if lane is None:
            lane = self._lanes[key] = _Lane(request.client, request.priority, now)
            if request.client not in self._paused:
                self._give_turns(lane)
        lane.requests[request] = None
        lane.slots += request.slots
        lane.size += request.size
        self.slots += request.slots
        self.size += request.size

    def push_front(self, request: Request) -> None:
        self._front[request] = None
        self.slots += request.slots
        self.size += request.size

    def peek(self) -> Request | None:
        if self._front:
            return next(iter(self._front))
        return next(iter(self._turns[0][3].requests)) if self._turns else None

    def pop(self, request: Request, now: float) -> None:
        """Remove the request that `peek` returned, and charge its slots to its client."""
        if not self._front:
            rank, served, _, lane = self._turns[0]
            self._clocks[lane.priority] = served
            lane.served_at = now
            if len(lane.requests) > 1:
                heapq.heapreplace(self._turns, (rank, served + request.slots, next(self._arrivals), lane))
        self.remove(request)

    def remove(self, request: Request) -> None:
        self.slots -= request.slots
        self.size -= request.size
        if request in self._front:
            del self._front[request]
            return
        key = request.client, request.priority
        lane = self._lanes[key]
        del lane.requests[request]
        lane.slots -= request.slots
        lane.size -= request.size
        if lane.requests:
            return
        del self._lanes[key]
        if self._turns and self._turns[0][3] is lane:
            heapq.heappop(self._turns)
        else:
            self._drop_turns(lambda other: other is lane)

    def pause(self, client: Hashable) -> None:
        self._paused.add(client)
        self._drop_turns(lambda lane: lane.client == client)

    def resume(self, client: Hashable) -> None:
        if client in self._paused:
            self._paused.remove(client)
            for lane in self._lanes.values():
                if lane.client == client:
                    self._give_turns(lane)

    def rescue_starved(self, now: float) -> None:
        """Let one request through from each lane that higher priorities have kept waiting."""
        if self._front or not self._turns:
            return
        # A higher priority whose requests start at once is never seen waiting, but it has a clock.
        top = max([self._turns[0][3].priority, *self._clocks])
        starved = [
            lane for *_, lane in self._turns if lane.priority < top and now - lane.served_at > STARVATION_SECONDS
        ]
        for lane in starved:
            lane.served_at = now
            request = next(iter(lane.requests))
            self.remove(request)
            self.push_front(request)

    def displaced_by(self, request: Request, by_size: bool) -> Request | None:
        """The request to evict from a full queue so that the new request's client gets its share, or None."""
        shares: dict[Hashable, int] = defaultdict(int)
        for lane in self._lanes.values():
            shares[lane.client] += lane.size if by_size else lane.slots
        wanted = shares[request.client] + (request.size if by_size else request.slots)
        largest = max(shares, key=shares.__getitem__)
        if shares[largest] <= wanted:
            return None
        lane = min((lane for lane in self._lanes.values() if lane.client == largest), key=lambda lane: lane.priority)
        newest = next(reversed(lane.requests))
        left = shares[largest] - (newest.size if by_size else newest.slots)
        return newest if left >= wanted and not newest.cannot_retry else None

    def _give_turns(self, lane: _Lane) -> None:
        heapq.heappush(self._turns, (-lane.priority, self._clocks.get(lane.priority, 0), next(self._arrivals), lane))

    def _drop_turns(self, unwanted: Callable[[_Lane], bool]) -> None:
        self._turns = [turn for turn in self._turns if not unwanted(turn[3])]
        heapq.heapify(self._turns)
