"""The interface between a worker and what it runs: a native environment, or a stock verifiers one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from ..inference.engine import Inference
from ..protocol.codec import EncodeError, pack
from ..protocol.errors import BadRequest
from ..protocol.frames import Header, check_nesting, parse_payload, reply_frames
from ..protocol.job import Job
from ..protocol.link import Gate
from ..protocol.messages import EnvInfo, RunRequest, TasksRequest
from ..protocol.redaction import conceal
from ..protocol.trace import Phase, Trace, TraceError
from ..runtimes.owner import Owner

Encode = Callable[[Trace], bytes]


class Attempt(Protocol):
    """One attempt at a request."""

    header: Header
    payload: bytes
    dialect: str | None

    @property
    def is_recorded(self) -> bool: ...

    def start_job(self, request: RunRequest, encode: Encode = pack) -> Job:
        """The job to run. Each trace that is reported to it leaves at once, as `encode` gives it."""
        ...

    def emit(self, frames: list[bytes]) -> None:
        """Send the client a message ahead of the reply."""

    def reply(self, frames: list[bytes], summaries: list[Trace], traces: Sequence[Trace] = ()) -> None:
        """Send a whole reply. The metrics read `summaries`, and the recording gets `traces`."""


class Host(Protocol):
    """Made in the template, where it must start no thread and no event loop."""

    @property
    def info(self) -> EnvInfo: ...

    @property
    def sandboxes(self) -> int:
        """How many are open now."""
        ...

    @property
    def tainted(self) -> str | None:
        """Why this worker should be replaced once it has finished its work."""
        ...

    def task_fields(self, idx: int) -> dict[str, Any]: ...

    def serving(self, owner: Owner, gate: Gate, inference: Inference) -> AbstractAsyncContextManager[None]:
        """Entered once in each worker, around all of its attempts."""
        ...

    async def run(self, attempt: Attempt) -> None:
        """Answer a request, and return after its teardown. A Refused becomes a refusal, and any other a failure."""


def parse_run_request(attempt: Attempt) -> RunRequest:
    header = attempt.header
    request: RunRequest = parse_payload(attempt.payload, RunRequest)
    attempt.payload = b""  # Or the task would be held twice for as long as it runs.
    if request.sampling:
        check_nesting(request.sampling, "sampling")
    if request.task:
        check_nesting(request.task, "task")
    if header.method == "score":
        if len(request.traces) != header.n:
            raise BadRequest(f"n is {header.n}, but the payload has {len(request.traces)} traces to score")
    elif (header.task is None) == (request.task is None):
        raise BadRequest("give a task's index in the header, or its fields in the payload, and not both")
    return request


def answer_tasks(attempt: Attempt, count: int, fields_of: Callable[[int], object]) -> None:
    page: TasksRequest = parse_payload(attempt.payload, TasksRequest)
    indexes = range(count)[page.start : page.start + page.count]
    attempt.reply(reply_frames(attempt.header.id, "ok", pack(conceal([fields_of(index) for index in indexes]))), [])


def encode_within(trace: Trace, encode: Encode, limit: int) -> tuple[Trace, bytes]:
    """The trace and its bytes. One that cannot be sent is replaced by an error, so that it fails alone."""
    try:
        if len(data := encode(trace)) <= limit:
            return trace, data
        cause = f"the trace has {len(data):,} bytes, more than is left of the 512 MiB that a reply may hold"
    except EncodeError as error:
        cause = f"the trace cannot be encoded: {error}"
    kept = ("id", "env", "task_idx", "attempts", "usage", "timings", "policy_version", "tags", "dropped")
    bare = Trace(**{name: getattr(trace, name) for name in kept})
    bare.fail(TraceError(Phase.ENCODING, cause, code="unencodable"))
    return bare, encode(bare)
