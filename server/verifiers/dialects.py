"""The broker's side of each dialect. It reads of a body only what a native header would have said."""

from collections.abc import Mapping
from time import monotonic, time
from typing import Annotated, Any

import msgspec
import structlog
from msgspec import Meta, Raw, Struct

from ...protocol import codec
from ...protocol.errors import Refused
from ...protocol.frames import MAX_GROUP, MAX_REQUEST_BYTES, Header, Malformed, too_large
from ...protocol.messages import CancelRequest, EnvInfo, Failed
from ...protocol.trace import Timings, Trace
from ..observe.logs import Throttle
from .to_stock import stock_error, task_02, trace_02
from .wire import V02, V03, V04, Record, id_text, pack, reply_frames, request_failed, succeeded

log = structlog.get_logger()
_throttle = Throttle(lines=1, seconds=60.0)  # It remembers each message, and ours are a few fixed sentences.

METHODS = {
    V02: (b"health", b"info", b"run_rollout", b"run_group"),
    V03: (b"health", b"run", b"cancel"),
    V04: (b"health", b"run", b"cancel"),
}
MAX_ID_BYTES = 256
# A client that can read our answer to `health` asks once. One that cannot asks every 2 s: four times within this.
HEALTH_WINDOW = 10.0


class _Rollout(Struct):
    task_idx: Annotated[int, Meta(ge=0)]


class _GroupRequest(_Rollout):
    n: Annotated[int, Meta(ge=1, le=MAX_GROUP)]


class _Cancel(Struct):
    request_id: str


class _Run(Struct):
    """Only the keys are read. Stock clients send every field, so these tell 0.3 from 0.4."""

    client: dict[str, Raw] = {}
    task_data: dict[str, Raw] = {}


class _Misdirected(Malformed):
    """Its refusal is framed for the sender, who could not read ours and would wait forever."""

    def __init__(self, message: str, request_id: str, sender: str) -> None:
        super().__init__(message, request_id)
        self.sender = sender


class StockDialect:
    def __init__(self, name: str) -> None:
        self.name = name
        self._heard = False  # Whether a client has gone on from `health` to other requests.
        self._health_times: list[float] = []

    def parse(self, frames: list[bytes]) -> tuple[Header, bytes]:
        request_id = _request_id(frames)
        if len(frames) != 3 or not request_id:
            raise Malformed(_describe_shape(frames), request_id)
        _, method, body = frames
        if len(body) > MAX_REQUEST_BYTES:
            raise Malformed(too_large(len(body)), request_id)
        if method == b"health":
            return Header(request_id, "health"), b""
        senders = _senders(method, body)
        if not senders:
            known = ", ".join(name.decode() for name in METHODS[self.name])
            raise Malformed(f"unknown method {method[:64]!r}; {self.name} has {known}", request_id)
        if self.name not in senders:
            problem = f"a verifiers client sent `{method.decode()}`, but this endpoint speaks {self.name}"
            _throttle.warning(advice := f"{problem}. Use {_flags(senders)}")
            raise _Misdirected(advice, request_id, senders[0])
        self._heard = True
        try:
            return _translate(request_id, method, body)
        except codec.DecodeError as error:
            raise Malformed(f"bad {method.decode()} request: {error}", request_id) from None

    def answer(self, header: Header, value: Any) -> list[bytes]:
        if isinstance(value, EnvInfo):
            body = succeeded(num_tasks=value.num_tasks, requires_group_scoring=value.requires_group_scoring)
        elif header.method == "cancel":
            body = succeeded(cancelled=bool(value))
        else:
            self._watch_health()
            body = succeeded()
        return self._frames(header.id, body)

    def refusal(self, request_id: str, error: Refused) -> list[bytes] | None:
        if not request_id:
            return None
        kind = "BadRequest" if isinstance(error, Malformed) else type(error).__name__
        dialect = error.sender if isinstance(error, _Misdirected) else self.name
        return reply_frames(dialect, request_id, pack(request_failed(kind, str(error))))

    def traces(self, header: Header, parts: list[bytes]) -> list[bytes]:
        body = parts[0]  # From 0.3 on, a request is one episode.
        if self.name == V02:
            fields = {"traces": [*map(Raw, parts)]} if header.method == "run_group" else {"trace": Raw(body)}
            body = codec.pack(succeeded(**fields))
        return reply_frames(self.name, header.id, body)

    def failure(self, header: Header, payload: bytes, failed: Failed, parts: Mapping[int, bytes] = {}) -> list[bytes]:
        if self.name != V02:
            # Only the task's own class knows its key, and prime-rl raises at an episode with a wrong one.
            # It takes a failed request as one failed episode.
            error = stock_error(failed.error)
            return self._frames(header.id, request_failed(error["type"], error["message"]))
        trace = Trace(timings=Timings(started=time()))
        trace.fail(failed.error)
        task = task_02(header.task or 0, {})
        return self.traces(header, [parts.get(member) or pack(trace_02(trace, task, {})) for member in range(header.n)])

    def cancelled(self, header: Header) -> list[bytes]:
        return self._frames(header.id, request_failed("Cancelled", "rollout aborted"))

    def probe(self) -> list[bytes]:
        return self._frames("probe", succeeded())  # Clients drop a reply to an id that they did not use.

    def _frames(self, request_id: str, body: Record) -> list[bytes]:
        return reply_frames(self.name, request_id, pack(body))

    def _watch_health(self) -> None:
        """A client that frames replies differently never gets past `health`, which looks the same in all dialects."""
        now, times = monotonic(), self._health_times
        if self._heard or (times and now - times[-1] < 0.5):  # Those sent before we were up come in one burst.
            return
        times[:] = [*times[-3:], now]
        if len(times) == 4 and now - times[0] < HEALTH_WINDOW:
            self._heard = True
            others = [V02, V03] if self.name == V04 else [V04]
            log.warning(
                f"a client keeps asking for health and for nothing else, as if it cannot read {self.name} replies. "
                f"If it waits in vain, restart with {_flags(others)}"
            )


DIALECTS = {name: StockDialect(name) for name in METHODS}


def _translate(request_id: str, method: bytes, body: bytes) -> tuple[Header, bytes]:
    if method == b"run":
        return Header(request_id, "run_rollout"), body
    if method == b"run_rollout":
        return Header(request_id, "run_rollout", task=codec.unpack(body, _Rollout).task_idx), body
    if method == b"run_group":
        group = codec.unpack(body, _GroupRequest)
        return Header(request_id, "run_group", task=group.task_idx, n=group.n), body
    if method == b"cancel":
        target = id_text(codec.unpack(body, _Cancel).request_id.encode(errors="replace"))
        return Header(request_id, "cancel"), codec.pack(CancelRequest(id=target))
    return Header(request_id, "info"), b""


def _request_id(frames: list[bytes]) -> str:
    """Empty if there is none to answer to."""
    return id_text(frames[0]) if len(frames) > 1 and len(frames[0]) <= MAX_ID_BYTES else ""


_decode_run = msgspec.msgpack.Decoder(_Run).decode


def _senders(method: bytes, body: bytes) -> list[str]:
    """The dialects that this request could be in."""
    if method == b"run":
        try:
            run = _decode_run(body)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return [V03, V04]
        if "network_allow" in run.task_data and "headers" in run.client:  # Not written by hand, then.
            marks = ("headers_from_env" in run.client, "artifact_max_bytes" in run.task_data)
            if all(marks) or not any(marks):
                return [V04 if marks[0] else V03]
    return [name for name, methods in METHODS.items() if method in methods]


def _describe_shape(frames: list[bytes]) -> str:
    if len(frames) == 2 and (frames[0] == b"health" or b"request_type" in frames[1][:4096]):
        problem = (
            "a client speaks the classic `verifiers.serve` wire, which has no dialect here. "
            f"Use the client in `verifiers.v1.serve`, with {_flags(list(METHODS))}"
        )
        _throttle.warning(problem)
        return problem
    return f"a verifiers request has 3 frames (an id of 1 to {MAX_ID_BYTES} bytes, a method, a body)"


def _flags(dialects: list[str]) -> str:
    return " or ".join(f"--dialect {name}" for name in dialects)
