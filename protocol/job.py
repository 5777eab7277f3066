"""A request as the code that runs it sees it, and its traces when it could not run."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec

from .frames import Header
from .inspection import RunningRollout
from .messages import Failed, Generate, Generated, RunRequest
from .redaction import conceal_fields
from .trace import Phase, Trace
from .trainer import TrainerState


async def _first_engine(engines: tuple[str, ...], live: tuple[str, ...]) -> str:
    return live[0]


@dataclass(slots=True)
class Job:
    id: str
    request: RunRequest
    task_idx: int | None = None  # None when `request.task` has the fields.
    n: int = 1
    grouped: bool = False  # Asked for as a group, even if of one.
    deadline: float | None = None  # On the trainer's clock.
    attempts: int = 1
    queued: float = 0.0  # Seconds spent in the broker.
    policy_version: int | None = None
    tags: tuple[str, ...] = ()
    generate: Callable[[Generate], Awaitable[Generated]] | None = None  # Reaches the client.
    # The phase of each member that holds a slot. It starts with the members to run: by default, all.
    phases: dict[int, Phase] = field(default_factory=dict)
    # Called with a member and its final trace, and with None if its slot is freed only later.
    on_progress: Callable[[int, Trace | None], None] = lambda member, trace: None
    spare: int = 0  # How many of the members in `phases` are dropped in the end.
    trainer: TrainerState = field(default_factory=TrainerState)
    # Gives the group's engine, of those that are live. It stays the same for as long as that one is.
    choose_engine: Callable[[tuple[str, ...], tuple[str, ...]], Awaitable[str]] = _first_engine
    logs_calls: bool = False  # Whether answered calls are kept for a rerun.
    saved_calls: dict[int, list[bytes]] = field(default_factory=dict)  # Each member's, from earlier attempts.
    # Called with a member, an entry of its log of calls, and the oldest policy version in that answer.
    on_call: Callable[[int, bytes, int | None], None] = lambda member, entry, version: None
    # For `inspect`: a function for each member that holds a slot, which says what it is doing.
    live: dict[int, Callable[[], RunningRollout]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.phases = self.phases or dict.fromkeys(range(self.n + self.spare), Phase.SETUP)

    @property
    def version_in_force(self) -> int | None:
        policy = self.trainer.policy
        return self.policy_version if policy is None or policy.policy_version is None else policy.policy_version

    def report(self, member: int, trace: Trace | None, *, freed: bool) -> None:
        """Hand over a member's final trace, free its slot, or both."""
        if freed:
            self.phases.pop(member, None)
            self.live.pop(member, None)
        if trace is not None:
            conceal_fields(trace, keep=("token_rows",))
        self.on_progress(member, trace)


def failed_traces(failed: Failed, header: Header, request: RunRequest) -> list[Trace]:
    """A trace for each member of a request that ended without one from a worker."""
    traces = [msgspec.structs.replace(trace, rewards={}) for trace in request.traces] or [
        Trace(
            id=f"{header.id}-{member}",
            env=failed.env,
            task_idx=header.task,
            task=request.task,
            attempts=failed.attempts,
            policy_version=header.policy_version,
            tags=header.tags,
        )
        for member in range(header.n)
    ]
    for trace in traces:
        trace.fail(failed.error)
    return traces
