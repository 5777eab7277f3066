"""A request as the code that runs it sees it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from .messages import Generate, Generated, RunRequest


@dataclass(slots=True)
class Job:
    id: str
    request: RunRequest
    task_idx: int | None = None  # None when `request.task` has the fields.
    n: int = 1
    grouped: bool = False  # Asked for as a group, even if of one.
    deadline: float | None = None  # On the running event loop's clock.
    attempts: int = 1
    queued: float = 0.0  # Seconds spent in the broker.
    policy_version: int | None = None
    tags: tuple[str, ...] = ()
    generate: Callable[[Generate], Awaitable[Generated]] | None = None  # Reaches the client.
    # What it waits for now, for `rolloutd top`: setup, rollout, model, tool, sandbox, agent or scoring.
    phase: str = "setup"
