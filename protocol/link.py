"""The link between the broker and its workers. Both ends run one release, so this is not a public wire.

A worker sends [LINK, report, *frames for the client]. The broker sends [order, payload].
"""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from enum import StrEnum

import msgspec
from msgspec import Struct

from .frames import Header
from .inspection import RunningRollout
from .messages import PolicyState
from .recording import Recorded
from .status import OutageStatus

LINK = b"rolloutd-worker/2"
OLDEST_SHOWN = 20  # Requests that a beat names, and a status.
MAX_KNOWN_ENDPOINTS = 4096


class Limited(StrEnum):
    """What a worker needs the broker's permit for."""

    CREATE = "create"  # A sandbox.
    DELETE = "delete"
    OPEN = "open"  # A sandbox's whole life.


class _LinkMessage(Struct, tag=True, array_like=True, gc=False):
    pass


class Quota(_LinkMessage):
    """A limit that an environment or a request declares. All that use its name share it."""

    name: str
    concurrency: int | None
    rate: float | None  # A second.


class EngineChoice(_LinkMessage):
    """Asks which engine has the fewest slots. The permit adds `slots` to that one until it is released."""

    engines: tuple[str, ...]
    slots: int


Gate = Callable[[Limited | Quota], AbstractAsyncContextManager[None]]  # Holds a permit.


def no_limit(action: Limited | Quota) -> AbstractAsyncContextManager[None]:
    return nullcontext()


class Inquire(_LinkMessage):
    """A machine asks on what terms its workers may join. The answer is Terms, a Stop, or none while loading."""

    env: str


class Hello(_LinkMessage):
    """The worker has loaded the environment and takes work."""

    worker: str
    env: str
    pid: int
    host: str
    fingerprints: dict[str, str]


class Running(Struct, array_like=True):
    attempt: int
    phase: str


class Totals(Struct, array_like=True):
    """Sums over rollouts that have ended. Each dict is by the name of a tool or a reward."""

    scored: int = 0
    reward: float = 0.0
    truncated: int = 0  # Of the scored.
    tool_seconds: dict[str, float] = {}
    reward_seconds: dict[str, float] = {}
    reward_sums: dict[str, float] = {}
    reward_counts: dict[str, float] = {}  # Of the rollouts to which the reward applied.


class Beat(_LinkMessage):
    """The worker's event loop turns. Counters are what was added since the last beat."""

    lag: float
    memory: int
    sandboxes: int
    tainted: str | None
    oldest: list[Running]
    phases: dict[str, int]  # Slots by the phase that they are in.
    seconds: dict[str, float]  # By phase.
    input_tokens: int
    output_tokens: int
    sent_at: float = 0.0  # On the worker's clock.
    model_counts: dict[str, int] = {}  # Of retries, and of replayed and discarded tokens.
    outages: list[OutageStatus] = []
    tool_errors: float = 0.0
    totals: Totals | None = None


class Blocked(_LinkMessage):
    """From a worker's standby thread, on a connection of its own. The answer is an open Inspect, if there is one."""

    worker: str


class AttemptState(Struct):
    members: list[RunningRollout] = []
    stack: str | None = None  # Of all its tasks, if the members have none.
    phase: str | None = None
    blocked_by: int = 0  # The attempt whose code blocks the event loop.
    blocked_at: str | None = None  # The stack of a blocked event loop.


class Inspected(_LinkMessage):
    """The frame after this message is an AttemptState."""

    serial: int


class Done(_LinkMessage):
    """The whole reply to a request: `head`, then the frame after this message."""

    attempt: int
    held: int = 0  # Slots that the attempt still takes, for its teardowns.
    errors: tuple[str, ...] = ()  # The code of each failed rollout.
    refusal: str | None = None  # Its code.
    head: tuple[bytes, ...] = ()  # The reply's small frames, which the broker reads quicker here than one by one.
    records: tuple[bytes, ...] = ()  # Each trace as JSON, if the daemon records.


class MemberDone(_LinkMessage):
    """The frame after this message is the final trace of one member of a group, in the client's dialect."""

    attempt: int
    held: int
    member: int
    error: str | None  # Its code.
    record: bytes = b""  # As in Done.


class Freed(_LinkMessage):
    """A teardown has ended. When `held` is 0, so has the attempt."""

    attempt: int
    held: int


class Emit(_LinkMessage):
    """The frames after this go to the client, ahead of the reply."""

    attempt: int


class CallAnswered(_LinkMessage):
    """The frame after this message is an entry of a member's log of calls, or is empty."""

    attempt: int
    member: int
    version: int | None  # The oldest in the answer.


class EndpointsKnown(_LinkMessage):
    """These model endpoints have answered. A worker tells the broker, and the broker every worker."""

    names: list[str]


class PolicyApplied(_LinkMessage):
    serial: int


class Acquire(_LinkMessage):
    permit: int
    action: Limited | Quota | EngineChoice
    holding: tuple[int, ...] = ()  # Permits of this kind that the asker keeps until it has been granted this one.


class Release(_LinkMessage):
    """Releases a permit, or cancels a pending Acquire."""

    permit: int


class Died(_LinkMessage):
    """A machine reports the death of one of its workers, with what the worker was doing. The answer is a Stop."""

    worker: str
    cause: str
    executing: tuple[int, ...]
    crashed: bool


_OnWork = Done | MemberDone | Freed | Emit | CallAnswered
_OnState = Beat | Blocked | Inspected | Died
Report = Inquire | Hello | _OnState | _OnWork | Acquire | Release | EndpointsKnown | PolicyApplied


class Run(_LinkMessage):
    """Then come the request's payload and, on a rerun, the members' logs of calls."""

    attempt: int
    header: Header
    dialect: str | None
    timeout: float
    attempts: int
    queued: float
    finished: tuple[int, ...] = ()  # Members whose traces the broker has from an earlier attempt.
    client: int = 0
    policy: PolicyState | None = None
    logs_calls: bool = False
    recorded: Recorded = Recorded.NOTHING


class ApplyPolicy(_LinkMessage):
    """A client has paused or resumed. The answer is PolicyApplied."""

    client: int
    policy: PolicyState
    serial: int
    wait: bool  # For the client's calls in flight.


class Abort(_LinkMessage):
    attempt: int


class Inspect(_LinkMessage):
    """The answer is Inspected."""

    serial: int
    attempt: int
    member: int | None = None


class Answer(_LinkMessage):
    """The payload is the client's answer to a `generate` message."""

    attempt: int


class Repeat(_LinkMessage):
    """The client has reconnected, and may have missed a `generate` message, or lost its answer on the way."""

    attempt: int


class Grant(_LinkMessage):
    permit: int
    refusal: str | None = None  # Why the permit can never be granted.
    engine: str = ""  # For an EngineChoice.


class Probe(_LinkMessage):
    """Ignored. The broker sends it after a connection has closed, to learn whose it was."""


class RenewLease(_LinkMessage):
    """A worker on another machine must end its work unless it gets another of these in time."""

    until: float  # On the worker's clock, counted from its beat, so that a slow network cannot lengthen it.


class Terms(_LinkMessage):
    fingerprints: dict[str, str]
    settings: str  # JSON.


class Stop(_LinkMessage):
    refusal: str | None = None  # Why the worker may not join.


_OnAttempt = Run | Abort | Answer | Repeat | Inspect
Order = _OnAttempt | Grant | Probe | RenewLease | Terms | Stop | ApplyPolicy | EndpointsKnown

encode = msgspec.msgpack.Encoder().encode
decode_order = msgspec.msgpack.Decoder(Order).decode
decode_report = msgspec.msgpack.Decoder(Report).decode
