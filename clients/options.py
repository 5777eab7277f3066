"""The arguments of a run: their checks, and the header that they become."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsIndex, TypedDict

from ..protocol.errors import BadRequest
from ..protocol.frames import DEFAULT_TIMEOUT, MAX_GROUP, Header
from ..protocol.messages import (
    Budgets,
)
from .model import Model

TaskRef = SupportsIndex | Mapping[str, Any]  # An index, or a task's fields.


class RunOptions(TypedDict, total=False):
    sampling: Mapping[str, Any] | None  # Passed to the engine as it is.
    env: str | None  # Needed when the daemon has several.
    timeout: float | None  # One deadline for queueing, retries, rollout and scoring. An hour by default.
    priority: int  # Higher goes first, from -1000 to 1000.
    tags: Iterable[str]
    policy_version: int | Callable[[], int] | None  # A function is asked as each request is sent.
    budgets: Budgets | Mapping[str, float] | None
    spare: int  # For a group: start this many more members, and keep the first `n` that finish.


def check_arguments(method: str, model: Model, options: Mapping[str, Any], allowed: Any) -> None:
    if unknown := options.keys() - allowed.__optional_keys__:
        known = ", ".join(allowed.__annotations__)
        raise TypeError(f"{method} has no option {unknown.pop()!r}. It takes {known}; the engine's go in sampling.")
    if not isinstance(model, Model):
        raise TypeError('model must be a Model, such as Model("my-policy", base_url="http://127.0.0.1:8000/v1")')


def task_in(cell: Any) -> Any:
    """In a dataset, a task's fields hold None for each one that only other rows give."""
    return {name: value for name, value in cell.items() if value is not None} if isinstance(cell, Mapping) else cell


def index_or_fields(task: Any) -> tuple[int | None, Any]:
    if isinstance(task, SupportsIndex) and not isinstance(task, bool):
        if (index := operator.index(task)) < 0:
            raise BadRequest(f"task {index} is out of range: tasks are counted from 0")
        return index, None
    if isinstance(task, Mapping):
        return None, dict(task)
    if hasattr(task, "model_dump"):
        return None, task
    raise BadRequest(f'a task is an index or a dict of fields, such as {{"prompt": ...}}, not a {type(task).__name__}')


def header_of(request_id: str, method: str, index: int | None, n: int, grouped: bool, options: RunOptions) -> Header:
    timeout, version = options.get("timeout"), options.get("policy_version")
    if timeout is not None and not timeout > 0:
        raise BadRequest(f"timeout is {timeout}; it must be a number of seconds above 0")
    if not isinstance(n, int | SupportsIndex) or not 1 <= operator.index(n) <= MAX_GROUP:
        raise BadRequest(f"n is {n!r}; a group has from 1 to {MAX_GROUP:,} rollouts")
    spare = options.get("spare", 0)
    if not isinstance(spare, SupportsIndex) or not 0 <= operator.index(spare) <= MAX_GROUP:
        raise BadRequest(f"spare is {spare!r}; it must be a whole number from 0 to {MAX_GROUP:,}")
    return Header(
        request_id,
        method,
        options.get("env"),
        index,
        n,
        options.get("priority", 0),
        DEFAULT_TIMEOUT if timeout is None else min(float(timeout), 1e9),
        read_tags(options.get("tags", ())),
        version() if callable(version) else version,
        grouped,
        spare=spare,
    )


def read_tags(tags: Iterable[str] | None) -> tuple[str, ...]:
    if isinstance(tags, Mapping):
        raise BadRequest('tags are a list of strings, such as ["eval", "step-12"]')
    return (tags,) if isinstance(tags, str) else tuple(tags or ())


def read_budgets(options: RunOptions) -> Budgets | None:
    budgets = options.get("budgets")
    return Budgets(**dict[str, Any](budgets)) if isinstance(budgets, Mapping) else budgets
