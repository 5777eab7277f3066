"""The four ends of a request: a reply, a failure, a refusal or a cancellation. Each is sent, counted and recorded."""

from typing import NamedTuple

import msgspec

from ...pool import events as e
from ...pool.state import Request
from ...protocol.frames import Header
from ...protocol.messages import Failed
from ...protocol.recording import Recorded
from ...system.sockets import Frames
from ..dialect import Dialect
from ..observe.counters import Counters
from ..observe.logs import Throttle
from ..recording.recording import GroupTicket, Recording, encode_failure
from .call_logs import CallLogs, RequestLog
from .kept import WORTH_KEEPING, KeptReplies
from .router import RECONNECT_GRACE, Peer


class MemberTrace(NamedTuple):
    """The final trace of one member of a group, as its worker encoded it."""

    data: bytes
    error: str | None  # Its code.
    record: bytes  # As JSON, if the daemon records.


class ClientRequest(msgspec.Struct, gc=False):
    """A client's message. The scheduler carries it as `Request.message`."""

    peer: Peer
    dialect: Dialect
    header: Header
    payload: bytes
    members: dict[int, MemberTrace] = {}  # Kept here until the group is whole, so that they outlive their worker.
    fingerprint: str = ""  # Of the code that made them.
    calls: RequestLog | None = None
    recorded: Recorded = Recorded.NOTHING
    ticket: GroupTicket | None = None


class Replies:
    def __init__(
        self, counters: dict[str, Counters], call_logs: CallLogs, kept: KeptReplies, recording: Recording | None
    ) -> None:
        self._recording = recording
        self._call_logs, self._kept = call_logs, kept
        self._counters = counters
        self._throttle = Throttle()

    def expect(self, request: Request) -> None:
        """Give a new request its place in the recording."""
        if self._recording and (message := request.message).header.method in ("run_rollout", "run_group"):
            key = None
            # verifiers' clients ask for a group as equal requests, each for one rollout.
            if message.dialect.name and message.header.method == "run_rollout":
                key = message.peer.number, request.env, hash(message.payload)
            message.recorded, message.ticket = self._recording.recorded, self._recording.admit(key)

    def deliver(self, command: e.Deliver, now: float) -> None:
        """`command.reply` is a worker's Done with its frames, or None for a group whose members are all here."""
        request, counters = command.request, self._counters[command.request.env]
        message: ClientRequest = request.message
        if command.reply is None:
            members = [message.members[member] for member in sorted(message.members)]
            frames = message.dialect.traces(message.header, [member.data for member in members])
            errors, refusal = [member.error for member in members if member.error], None
            records = [member.record for member in members]
        else:
            done, frames = command.reply
            errors, refusal, records = done.errors, done.refusal, done.records
        self._send(request, frames, now)
        if self._recording and message.ticket:
            self._recording.keep(message.ticket, records, has_error=bool(errors))
        if refusal:
            counters.refusals[refusal] += message.header.n
        elif message.header.method != "tasks":
            counters.completed += message.header.n - len(errors)
            counters.dropped += message.header.spare
            counters.duration.observe(now - request.submitted_at)
            for code in errors:
                counters.count_error(code)

    def fail(self, command: e.Fail, now: float) -> None:
        request, error, counters = command.request, command.error, self._counters[command.request.env]
        message: ClientRequest = request.message
        counters.count_error(error.code, message.header.n - len(message.members))
        for member in message.members.values():
            if member.error:
                counters.count_error(member.error)
            else:
                counters.completed += 1
        self._log("a request failed", request, error.cause)
        failed = Failed(error, request.attempts + message.header.resent, request.env)
        # A spare that had finished takes the place of a member that had not.
        places = (place for place in range(message.header.n) if place not in message.members)
        members = {i if i < message.header.n else next(places): member for i, member in message.members.items()}
        parts = {i: member.data for i, member in members.items()}
        self._send(request, message.dialect.failure(message.header, message.payload, failed, parts), now)
        if self._recording and message.ticket:
            failures = enumerate(encode_failure(failed, message.header))
            records = [members[i].record if i in members else failure for i, failure in failures]
            self._recording.keep(message.ticket, records, has_error=True)

    def refuse(self, command: e.Refuse, _: float) -> None:
        request, error = command.request, command.error
        message: ClientRequest = request.message
        self._counters[request.env].refusals[error.code] += message.header.n
        self._free(message)
        self._log(f"refused a request: {error.code}", request, str(error))
        if frames := message.dialect.refusal(request.id, error):
            message.peer.send(frames)

    def confirm_cancel(self, command: e.ConfirmCancel, _: float) -> None:
        message: ClientRequest = command.request.message
        self._counters[command.request.env].cancelled += message.header.n
        self._free(message)
        message.peer.send(message.dialect.cancelled(message.header))

    def _send(self, request: Request, frames: Frames, now: float) -> None:
        message: ClientRequest = request.message
        peer = message.peer
        peer.send(frames)
        self._free(message)
        if (now - request.submitted_at > WORTH_KEEPING or peer.lost_at) and peer.grace > RECONNECT_GRACE:
            self._kept.keep(peer, message.header, message.payload, frames, now)

    def _free(self, message: ClientRequest) -> None:
        if message.calls:
            self._call_logs.free(message.calls)
        if self._recording and message.ticket:
            self._recording.release(message.ticket)

    def _log(self, event: str, request: Request, cause: str) -> None:
        task = request.message.header.task
        self._throttle.warning(event, request=request.id, env=request.env, task=task, cause=cause)
