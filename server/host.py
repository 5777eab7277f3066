"""What a worker runs: a native environment or a stock verifiers one, behind one interface."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol

from ..protocol.codec import EncodeError, pack
from ..protocol.frames import MAX_REPLY_BYTES, Header, reply_frames
from ..protocol.job import Job
from ..protocol.messages import EnvInfo, Generate, Generated, RunRequest
from ..protocol.trace import Trace, TraceError
from ..runtimes.manager import Gate
from ..runtimes.owner import Owner


@dataclass(slots=True)
class Call:
    """One attempt at a request."""

    header: Header
    payload: bytes
    dialect: str | None
    deadline: float  # On the event loop's clock.
    attempts: int
    queued: float
    emit: Callable[[list[bytes]], None]  # Sends the client a message ahead of the reply.
    generate: Callable[[Generate], Awaitable[Generated]]
    job: Job | None = None

    def start_job(self, request: RunRequest) -> Job:
        header = self.header
        self.job = Job(
            header.id,
            request,
            task_idx=header.task,
            n=header.n,
            grouped=header.grouped or header.method == "run_group",
            deadline=self.deadline,
            attempts=self.attempts,
            queued=self.queued,
            policy_version=header.policy_version,
            tags=header.tags,
            generate=self.generate,
        )
        return self.job


@dataclass(slots=True)
class Reply:
    frames: list[bytes]  # One message, in the call's dialect.
    traces: list[Trace] = field(default_factory=list)  # For metrics, which read only errors, timings and usage.


class Host(Protocol):
    """Made in the template, where it must start no thread and no event loop."""

    @property
    def info(self) -> EnvInfo: ...

    @property
    def sandboxes(self) -> int:
        """Open now."""
        ...

    @property
    def tainted(self) -> str | None:
        """Why this worker should be replaced once it has finished its work."""
        ...

    def serving(self, owner: Owner, gate: Gate) -> AbstractAsyncContextManager[None]:
        """Entered once in each worker, around all of its calls."""
        ...

    async def run(self, call: Call) -> Reply:
        """The worker turns a Refused into a refusal in the call's dialect, and any other exception into a failure."""
        ...


def native_reply(call: Call, traces: list[Trace]) -> Reply:
    """A trace that cannot be sent fails alone."""
    try:
        payload = pack(traces)
    except EncodeError:
        payload = None
    if payload is None or len(payload) > MAX_REPLY_BYTES:
        traces = [_sendable(trace, MAX_REPLY_BYTES // len(traces) - 8) for trace in traces]
        payload = pack(traces)
    return Reply(reply_frames(call.header.id, "ok", payload), traces)


def _sendable(trace: Trace, limit: int) -> Trace:
    try:
        size = len(pack(trace))
        if size <= limit:
            return trace
        cause = f"the trace has {size:,} bytes, more than its share of the 512 MiB that a reply may hold"
    except EncodeError as error:
        cause = f"the trace cannot be encoded: {error}"
    kept = ("id", "env", "task_idx", "attempts", "usage", "timings", "policy_version", "tags")
    bare = Trace(**{name: getattr(trace, name) for name in kept})
    bare.fail(TraceError("encoding", cause, code="unencodable"))
    return bare
