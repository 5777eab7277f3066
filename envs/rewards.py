"""The decorators that mark rewards and metrics, and how marked functions are found and called."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, TypeVar, overload

from ..protocol.errors import SetupError

F = TypeVar("F", bound=Callable[..., Any])
Kind = Literal["reward", "metric", "group_reward"]

MARK = "__rolloutd_scorer__"


class NoScore(Enum):
    NOT_APPLICABLE = "not applicable"


NOT_APPLICABLE = NoScore.NOT_APPLICABLE  # What a reward returns for a task that it does not apply to.


@overload
def reward(function: F, /) -> F: ...
@overload
def reward(*, weight: float = 1.0) -> Callable[[F], F]: ...
def reward(function: Any = None, /, *, weight: float = 1.0) -> Any:
    """Mark a method that scores one rollout. It may take `task`, `trace`, `r` (the Rollout) and `box` (its sandbox).

    It returns a number, `NOT_APPLICABLE`, or a dict from chats' names or turns' indexes to their own numbers.
    """
    return _mark(function, "reward", weight)


@overload
def group_reward(function: F, /) -> F: ...
@overload
def group_reward(*, weight: float = 1.0) -> Callable[[F], F]: ...
def group_reward(function: Any = None, /, *, weight: float = 1.0) -> Any:
    """Mark a method that gives one score for each of `traces`: the members of a group that have not failed."""
    return _mark(function, "group_reward", weight)


def metric(function: F, /) -> F:
    """Like `reward`, but the number goes to `trace.metrics` and adds nothing. It may be None."""
    return _mark(function, "metric", 0.0)


def _mark(function: Any, kind: Kind, weight: float) -> Any:
    if not isinstance(weight, int | float) or not math.isfinite(weight):
        raise TypeError(f"a reward's weight must be a finite number, not {weight!r}")
    if function is None:
        return lambda function: _mark(function, kind, weight)
    if not callable(target := getattr(function, "__func__", function)):
        raise TypeError(f"name the weight: @{kind}(weight={function!r})")
    setattr(target, MARK, (kind, float(weight)))
    return function


@dataclass(frozen=True, slots=True)
class Scorer:
    name: str
    kind: Kind
    weight: float
    function: Callable[..., Any]
    is_async: bool
    wants: dict[str, str]  # From a parameter's name to what it is given.

    def __str__(self) -> str:
        return f"{self.kind.replace('_', ' ')} {self.name}"


def find_scorers(env: object) -> list[Scorer]:
    """In the order of definition. An override stays a reward; `name = None` removes one."""
    marks: dict[str, tuple[Kind, float]] = {}
    for cls in reversed(type(env).__mro__):
        for name, value in vars(cls).items():
            target = value.__func__ if isinstance(value, staticmethod | classmethod) else value
            if isinstance(mark := inspect.getattr_static(target, MARK, None), tuple):
                marks[name] = mark
    return [_scorer(name, *mark, function) for name, mark in marks.items() if (function := getattr(env, name))]


_BY_NAME = {"task": "task", "trace": "trace", "r": "r", "rollout": "r", "box": "box", "sandbox": "box"}
_BY_TYPE = {"Trace": "trace", "Rollout": "r", "Sandbox": "box"}
_GROUP_BY_NAME = {"task": "task", "traces": "traces", "rollouts": "rollouts"}


def _scorer(name: str, kind: Kind, weight: float, function: Callable[..., Any]) -> Scorer:
    grouped = kind == "group_reward"
    by_name, by_type = (_GROUP_BY_NAME, {}) if grouped else (_BY_NAME, _BY_TYPE)
    by_position = ("task", "traces" if grouped else "trace")
    parameters = [p for p in inspect.signature(function).parameters.values() if p.kind < p.VAR_KEYWORD]
    wants: dict[str, str] = {}
    for index, parameter in enumerate(parameters):
        hint = parameter.annotation
        type_name = re.sub(r".*\.", "", hint) if isinstance(hint, str) else getattr(hint, "__name__", "")
        want = by_type.get(type_name) or by_name.get(parameter.name.lstrip("_"))
        if want is None and parameter.default is not parameter.empty:
            continue
        if want is None and index < 2 <= len(parameters):
            want = by_position[index]
        if (
            want is None
            or want in wants.values()
            or parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY)
        ):
            choices = "task, traces and rollouts" if grouped else "task, trace, r and box"
            raise SetupError(
                f"@{kind} {name} has a parameter `{parameter}` that cannot be supplied. It may take {choices}."
            )
        wants[parameter.name] = want
    return Scorer(name, kind, weight, function, inspect.iscoroutinefunction(function), wants)
