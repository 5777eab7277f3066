"""The scheduler's records of limits, requests and workers."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from msgspec import Struct


@dataclass(frozen=True, slots=True)
class Limits:
    """The limits of one environment's pool. docs/settings.md explains each."""

    min_workers: int = 1
    max_workers: int = 1
    slots: int = 128
    max_slots: int = 512
    max_queued: int = 131_072
    max_queued_bytes: int = 512 * 2**20
    max_attempts: int = 3
    stall_timeout: float = 60.0
    start_timeout: float = 600.0
    shrink_after: float = 20.0
    recycle_after: int | None = None
    max_memory: int | None = None


class Request(Struct, eq=False, gc=False):
    client: Hashable
    id: str
    env: str
    slots: int
    deadline: float
    priority: int = 0
    size: int = 0  # Bytes that the request holds in the broker.
    repeatable: bool = True
    cannot_retry: bool = False  # The client cannot resend after a refusal, so only max_queued_bytes applies.
    message: Any = None  # The broker's data, which the scheduler never reads.

    # The scheduler sets the remaining fields.
    attempts: int = 0
    deaths: int = 0  # Workers that died while running this request.
    unexplained_deaths: int = 0  # Those that were not a crash in some request's code.
    strikes: float = 0  # Deaths that count against `max_attempts`.
    crash: str | None = None  # How the last worker ended that only this request can have crashed or stalled.
    submitted_at: float = 0.0
    first_death_at: float = 0.0
    worker: "Worker | None" = None
    attempt: int = 0  # Names the current attempt, uniquely in this broker.
    held: int = 0  # Slots that the current attempt holds on its worker.
    torn_down: bool = False  # The worker has freed every slot, but one stays held until the request ends.
    overdue: bool = False  # The deadline has passed, and was extended by the grace.
    ended: bool = False


class WorkerState(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"  # Finishes its requests, and gets no more.
    STOPPING = "stopping"  # Empty, and told to exit.


@dataclass(slots=True, eq=False)
class Worker:
    id: str
    env: str
    generation: int | None  # The version of the environment's code. None for a worker that joined by itself.
    since: float  # When the worker was spawned, became ready, or was told to exit.
    state: WorkerState = WorkerState.STARTING
    heard_at: float = 0.0
    running: dict[int, Request] = field(default_factory=dict)  # By attempt. Ended requests stay while they hold slots.
    load: int = 0
    served: int = 0
    lag: float = 0.0
    grace: float = 0.0  # Seconds past `stall_timeout` for another machine to report where the worker was stuck.
    unfit: bool = False  # Tainted, oversized, used up or doomed: due for replacement, and never taken back.
    paused: bool = False  # Has served `recycle_after` slots, and takes no more while a replacement is expected.
    exclusive: bool = False  # Runs suspects or an oversized group, and takes nothing beside them.
    extra: bool = False  # Started for suspects alone, and no part of the shared pool.
