"""The arguments of `batches`, checked."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, SupportsIndex, TypedDict

from ...protocol.errors import BadRequest
from ...protocol.trace import Trace


class BatchOptions(TypedDict, total=False):
    tasks: Sequence[Any] | Mapping[str, Sequence[Any]] | None  # Indexes or fields; for a mix, by environment.
    seed: int
    epochs: int | None  # By default there is no end.
    state: Mapping[str, Any] | None
    rank: int
    world_size: int
    need_signal: bool  # Whether to drop a group in which no reward differs.
    keep: Callable[[list[Trace]], bool] | None  # The trainer's own test of a group's scored members.
    max_staleness: int | None  # In policy versions.
    max_tries: int  # For a task whose groups fail or go stale.
    max_slots: int | None  # Rollouts in flight. By default, those of two batches.
    max_wait: float  # Seconds for one batch.


_LEAST = {"groups": 1, "n": 1, "epochs": 1, "rank": 0, "world_size": 1, "max_staleness": 0, "max_tries": 1}
_LEAST |= {"max_slots": 1, "seed": -(2**63)}
_OPTIONAL = ("epochs", "max_staleness", "max_slots")


@dataclass(slots=True)
class BatchSettings:
    groups: int
    n: int
    tasks: Any = None
    seed: int = 0
    epochs: int | None = None
    state: Mapping[str, Any] | None = None
    rank: int = 0
    world_size: int = 1
    need_signal: bool = True
    keep: Callable[[list[Trace]], bool] | None = None
    max_staleness: int | None = None
    max_tries: int = 3
    max_slots: int | None = None
    max_wait: float = 7200.0

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            if (value := getattr(self, name)) is None and name in _OPTIONAL:
                continue
            if not isinstance(value, SupportsIndex) or operator.index(value) < least:
                bound = "" if name == "seed" else f", {least} or more"
                raise BadRequest(f"{name} is {value!r}; it must be a whole number{bound}")
            setattr(self, name, operator.index(value))
        if self.rank >= self.world_size:
            raise BadRequest(f"rank is {self.rank}; it must be below world_size, which is {self.world_size}")
        if self.n == 1 and self.need_signal:
            raise BadRequest("the rewards in a group of one never differ. Raise n, or pass need_signal=False.")
        if not (self.keep is None or callable(self.keep)):
            raise BadRequest("keep is a function that takes a group, and says whether to train on it")
        if not (isinstance(self.max_wait, Real) and self.max_wait > 0):
            raise BadRequest(f"max_wait is {self.max_wait!r}; it must be a number of seconds above 0")

    def own_tasks(self, names: list[str]) -> dict[str, Sequence[Any]]:
        """The trainer's own tasks, for the environments that have them."""
        if self.tasks is None:
            return {}
        if not isinstance(self.tasks, Mapping) and len(names) > 1:
            raise BadRequest(f"with several environments, give tasks by name, as in {{{names[0]!r}: [...]}}")
        tasks = dict(self.tasks) if isinstance(self.tasks, Mapping) else {names[0]: self.tasks}
        for env, each in tasks.items():
            if isinstance(each, str | Mapping) or not (hasattr(each, "__len__") and hasattr(each, "__getitem__")):
                raise BadRequest(f"the tasks of {env} must be a list or a dataset, which can be shuffled and resumed")
        return tasks
