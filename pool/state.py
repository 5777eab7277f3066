"""What the scheduler keeps about limits, requests and workers."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from msgspec import Struct


@dataclass(frozen=True, slots=True)
class Limits:
    """One environment's. docs/settings.md explains each."""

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
    size: int = 0  # Bytes that it holds in the broker.
    repeatable: bool = True
    patient: bool = False  # Its client cannot back off, so only the bound in bytes refuses it.
    message: Any = None  # The broker's own. The scheduler never looks inside.

    # The rest is the scheduler's.
    attempts: int = 0
    deaths: int = 0  # Of workers that were running it.
    lone_deaths: int = 0  # Of workers that were running nothing else.
    submitted_at: float = 0.0
    first_death_at: float = 0.0
    worker: "Worker | None" = None
    attempt: int = 0  # Names the current attempt, uniquely in this broker.
    held: int = 0  # Slots that the current attempt holds on its worker.
    torn_down: bool = False  # The worker has freed every slot, but one stays held until the request ends.
    overdue: bool = False
    ended: bool = False


class WorkerState(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"  # Finishes what it has, and gets no more.
    STOPPING = "stopping"  # Empty, and told to exit.


@dataclass(slots=True, eq=False)
class Worker:
    id: str
    env: str
    generation: int | None  # Of the environment's code. None for a worker that joined by itself.
    since: float  # When it was started, became ready, or was told to exit.
    state: WorkerState = WorkerState.STARTING
    heard_at: float = 0.0
    running: dict[int, Request] = field(default_factory=dict)  # By attempt. Ended requests stay while they hold slots.
    load: int = 0
    served: int = 0
    lag: float = 0.0
    unfit: bool = False  # Tainted, oversized, used up or doomed: due for replacement, and never taken back.
    paused: bool = False  # Has served `recycle_after` slots, and takes no more while a replacement is expected.
    exclusive: bool = False  # Runs suspects or an oversized group, and takes nothing beside them.
