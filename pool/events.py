"""The scheduler's inputs (events) and outputs (commands)."""

from collections.abc import Hashable
from typing import Any

from msgspec import Struct

from ..protocol.errors import Refused
from ..protocol.trace import TraceError
from .state import Request


class Event(Struct, frozen=True, gc=False):
    pass


class Submitted(Event, frozen=True):
    request: Request


class CancelRequested(Event, frozen=True):
    client: Hashable
    id: str


class OperatorCancelled(Event, frozen=True):
    """The client did not ask for this, so it gets traces with an error, and finished members keep their scores."""

    client: Hashable
    id: str


class ClientGone(Event, frozen=True):
    client: Hashable


class ClientStalled(Event, frozen=True):
    """A client has stopped reading its replies, or has resumed."""

    client: Hashable
    stalled: bool


class ClientPaused(Event, frozen=True):
    """A client has paused, which stops the deadlines of its requests, or has resumed."""

    client: Hashable
    paused: bool


class WorkerReady(Event, frozen=True):
    worker: str


class WorkerJoined(Event, frozen=True):
    """A worker that the scheduler did not spawn has connected, and is ready."""

    worker: str
    env: str


class WorkerBeat(Event, frozen=True):
    worker: str
    lag: float = 0.0
    memory: int = 0
    tainted: str | None = None
    grace: float = 0.0  # Seconds to add to `stall_timeout`.


class RecycleWorker(Event, frozen=True):
    """Replace a worker and drain it. A joined worker is drained at once, with no replacement."""

    worker: str


class TemplateLost(Event, frozen=True):
    """A template died with these workers. Stop dispatching to them before their exits arrive."""

    workers: list[str]


class Evidence(Struct, frozen=True, gc=False):
    """What a worker was doing when it died or stalled."""

    executing: tuple[int, ...] = ()  # The attempts whose code was running, and not waiting.
    crashed: bool = False  # The cause lay inside the worker. Otherwise it may have been killed from outside.


class WorkerExited(Event, frozen=True):
    worker: str
    cause: str  # Completes "the worker ...".
    evidence: Evidence = Evidence()


class Finished(Event, frozen=True):
    """An attempt's reply ends its request. `held` slots stay taken by teardowns that are still running."""

    worker: str
    attempt: int
    reply: Any = None
    held: int = 0


class SlotsFreed(Event, frozen=True):
    """An attempt now holds only `held` slots. This may come before or after Finished."""

    worker: str
    attempt: int
    held: int


class Reload(Event, frozen=True):
    """Roll the environment's workers onto this generation of its code."""

    env: str
    generation: int


class Drain(Event, frozen=True):
    grace: float


class Tick(Event, frozen=True):
    silent: dict[str, Evidence] = {}  # For each worker on this machine that has missed its beats.


class PoolCommand(Struct, frozen=True, gc=False):
    pass


class Dispatch(PoolCommand, frozen=True):
    worker: str
    request: Request
    attempt: int


class AbortAttempt(PoolCommand, frozen=True):
    worker: str
    attempt: int


class Deliver(PoolCommand, frozen=True):
    """Send a worker's reply to the client. Every request ends with one Deliver, Fail, Refuse or ConfirmCancel."""

    request: Request
    reply: Any = None


class Fail(PoolCommand, frozen=True):
    request: Request
    error: TraceError


class Refuse(PoolCommand, frozen=True):
    request: Request
    error: Refused


class ConfirmCancel(PoolCommand, frozen=True):
    request: Request


class Spawn(PoolCommand, frozen=True):
    worker: str
    env: str
    generation: int


class Retire(PoolCommand, frozen=True):
    """Ask an empty worker to exit."""

    worker: str


class Kill(PoolCommand, frozen=True):
    worker: str
    cause: str


class Sweep(PoolCommand, frozen=True):
    """Remove the sandboxes and files that an exited worker left behind."""

    worker: str


class Exit(PoolCommand, frozen=True):
    pass
