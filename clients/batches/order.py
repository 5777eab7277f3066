"""Which task comes next: a seeded order for each environment, a mix of environments, and their saved state."""

import random
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from ...protocol.errors import BadRequest


class SavedOrder(Struct):
    size: int
    drawn: int = 0
    owed: list[tuple[int, int]] = []  # Tasks that were drawn and are not settled, each with its tries so far.
    credit: float = 0.0


class SavedState(Struct):
    seed: int
    rank: int
    world_size: int
    batches: int = 0  # Delivered so far.
    envs: dict[str, SavedOrder] = {}
    format: int = 1


@dataclass(slots=True, eq=False)
class Draw:
    """A task's place in the order. It is owed to the trainer until it is delivered, dropped or given up."""

    index: int
    tries: int = 0  # That failed, or went stale.


class TaskOrder:
    """One rank's part of an environment's epochs. Each epoch is a new shuffle, which the ranks deal out in turn."""

    def __init__(self, env: str, size: int, state: SavedState, epochs: int | None) -> None:
        saved = state.envs.get(env) or SavedOrder(size)
        if saved.size != size:
            raise BadRequest(
                f"state was saved when {env} had {saved.size:,} tasks, and it now has {size:,}. "
                f"Use the same tasks, or delete state['envs'][{env!r}] to start its order anew."
            )
        self._name, self._size, self._state, self._epochs = env, size, state, epochs
        self._drawn = saved.drawn
        self._again = deque(Draw(*each) for each in saved.owed)
        self._owed = dict.fromkeys(self._again)  # An ordered set.
        self._shuffled: tuple[int, list[int]] = -1, []
        self.credit = saved.credit  # In groups: how far the mix is behind on this environment.

    @property
    def epoch(self) -> float:
        return self._drawn * self._state.world_size / self._size

    @property
    def has_more(self) -> bool:
        return bool(self._again) or self._epochs is None or self._position < self._epochs * self._size

    @property
    def _position(self) -> int:
        return self._drawn * self._state.world_size + self._state.rank

    def draw(self) -> Draw:
        if self._again:
            return self._again.popleft()
        epoch, place = divmod(self._position, self._size)
        if self._shuffled[0] != epoch:
            self._shuffled = epoch, list(range(self._size))
            random.Random(f"{self._state.seed} {epoch} {self._name}").shuffle(self._shuffled[1])
        self._drawn += 1
        self._owed[draw := Draw(self._shuffled[1][place])] = None
        return draw

    def put_back(self, draw: Draw) -> None:
        self._again.append(draw)

    def settle(self, draw: Draw) -> None:
        del self._owed[draw]

    def saved(self) -> SavedOrder:
        return SavedOrder(self._size, self._drawn, [(each.index, each.tries) for each in self._owed], self.credit)


def deal(
    weights: Mapping[str, float], credits: Mapping[str, float], limits: Mapping[str, int], count: int
) -> tuple[Counter[str], dict[str, float]]:
    """Share `count` places among environments by weight, giving each to the one that is furthest behind.

    An environment in `limits` leaves the mix when it has that many. Returns the places, and the credits after them.
    """
    places, credits = Counter[str](), dict(credits)
    for _ in range(count):
        if not (live := [env for env in weights if places[env] < limits.get(env, count)]):
            break
        total = sum(weights[env] for env in live)
        for env in live:
            credits[env] += weights[env] / total
        places[chosen := max(live, key=credits.__getitem__)] += 1
        credits[chosen] -= 1
    return places, credits


def read_state(state: Mapping[str, Any] | None, seed: int, rank: int, world_size: int) -> SavedState:
    if state is None:
        return SavedState(seed, rank, world_size)
    try:
        saved = msgspec.convert(state, SavedState)
    except msgspec.ValidationError as error:
        raise BadRequest(f"state is not the dict that `batch.state` gave: {error}") from None
    if saved.format > 1:
        raise BadRequest("state was saved by a later release of rolloutd. Upgrade the client.")
    for name, given in (("seed", seed), ("rank", rank), ("world_size", world_size)):
        if (before := getattr(saved, name)) != given:
            raise BadRequest(
                f"state was saved with {name}={before}, and with {name}={given} tasks would be repeated and skipped. "
                f"Pass {name}={before}, or no state."
            )
    return saved


def read_mix(mix: Any) -> dict[str | None, float]:
    """The weight of each environment. None stands for the daemon's only one."""
    if mix is None or isinstance(mix, str):
        return {mix: 1.0}
    weights = dict.fromkeys(mix, 1) if isinstance(mix, Sequence) and all(isinstance(e, str) for e in mix) else mix
    if not isinstance(weights, Mapping) or not all(isinstance(env, str) for env in weights):
        raise BadRequest('the mix names environments, as in {"math": 3, "code": 1}. Tasks of your own go in tasks=.')
    for env, weight in weights.items():
        if not (hasattr(weight, "__float__") and 0 <= weight < float("inf")):
            raise BadRequest(f"the weight of {env} is {weight!r}; it must be a number, 0 or more")
    if not any(weights.values()):
        raise BadRequest("the mix needs an environment with a weight above 0")
    return {env: float(weight) for env, weight in weights.items() if weight}
