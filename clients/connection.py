"""Many requests on one socket: each ends exactly once, whatever happens to the daemon."""

import asyncio
import itertools
import os
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import zmq

from ..protocol.clock import Clock
from ..protocol.codec import DecodeError, pack, unpack
from ..protocol.errors import REFUSALS, BadRequest, Cancelled, Forbidden, Overloaded, Refused, Unreachable
from ..protocol.frames import (
    MAX_HEADER_BYTES,
    MAX_REQUEST_BYTES,
    SIGNATURE,
    WORK_METHODS,
    Header,
    ReplyHeader,
    too_large,
)
from ..protocol.keys import ClientKey
from ..protocol.messages import CancelRequest, PolicyState, Refusal
from ..system.sockets import Dealer

# A live daemon ends a late request itself, and says where the time went. This is how long we wait for that.
ANSWER_GRACE = 3.0
MAX_BACKOFF = 5.0
_WALL_CLOCK = Clock()


@dataclass(slots=True, eq=False)
class Pending:
    header: Header
    payload: bytes
    timeout: float
    clock: Clock
    deadline: float
    outcome: asyncio.Future[tuple[str, Any]]  # A reply's kind and payload.
    on_generate: Callable[["Pending", Any], None] | None
    timer: asyncio.TimerHandle | None = None
    retry: asyncio.TimerHandle | None = None
    sent: bool = False  # A daemon may have it.
    refusals: int = 0

    @property
    def is_work(self) -> bool:
        """Whether a worker answers it. Such a request has a deadline in the daemon, and can be cancelled."""
        return self.header.method in WORK_METHODS


class Connection:
    def __init__(self, address: str, key: ClientKey | None, retry_overloaded: bool) -> None:
        self.loop = asyncio.get_running_loop()
        self._address, self._key = address, key
        self._retry_overloaded = retry_overloaded
        self._pending: dict[str, Pending] = {}
        self._ids = map(f"{os.urandom(6).hex()}-{{}}".format, itertools.count())
        self.policy: PolicyState | None = None  # What `pause` and `resume` last said.
        self.clock = Clock()  # Stands still during a pause. The deadlines of work are on it.
        self._dealer: Dealer | None = None
        self._connect()

    @property
    def connected(self) -> bool:
        return self._dealer is not None and self._dealer.connected

    def new_id(self) -> str:
        return next(self._ids)

    async def request(
        self, header: Header, payload: bytes, timeout: float, on_generate: Callable[[Pending, Any], None] | None = None
    ) -> tuple[str, Any]:
        """Gives the kind, `ok` or `failed`, and the payload of the reply."""
        if len(payload) > MAX_REQUEST_BYTES:
            raise BadRequest(too_large(len(payload)))
        if header.tags and len(pack(header)) > MAX_HEADER_BYTES:
            raise BadRequest("the tags are too long: a request takes 16 tags of 256 characters")
        clock = self.clock if header.method in WORK_METHODS else _WALL_CLOCK
        pending = Pending(
            header, payload, timeout, clock, clock.now() + timeout, self.loop.create_future(), on_generate
        )
        self._pending[header.id] = pending
        pending.timer = self.loop.call_later(timeout, self._expire, pending)
        try:
            self._connect()
            self._send(pending)
            return await pending.outcome
        finally:
            pending.timer.cancel()
            if pending.retry:
                pending.retry.cancel()
            # Still here, so no reply ended it: the caller was cancelled, or the deadline passed.
            if self._pending.pop(header.id, None) and pending.sent and pending.is_work:
                self.notify(Header(self.new_id(), "cancel"), pack(CancelRequest(header.id)))

    def notify(self, header: Header, payload: bytes) -> None:
        """Send a message whose answer does not matter."""
        if self._dealer:
            self._dealer.send((SIGNATURE, pack(header), payload))

    def set_policy(self, policy: PolicyState | None) -> None:
        """Take a new state, which every daemon is told from now on."""
        was_paused, paused = bool(self.policy and self.policy.paused), bool(policy and policy.paused)
        if paused != was_paused:
            self.clock.stop() if paused else self.clock.start()
        self.policy = policy
        for pending in self._pending.values():
            if pending.header.method == "set_policy" and policy:  # Sent again, it must not undo a later one.
                pending.payload = pack(policy)

    def cancel_locally(self, wanted: CancelRequest) -> int:
        work = ((each, each.header) for each in self._pending.values() if each.is_work)
        chosen = [each for each, header in work if wanted.selects(header.id, header.tags, header.policy_version)]
        for pending in chosen:
            self._end(pending, Cancelled("the request was cancelled"))
        return len(chosen)

    def close(self) -> None:
        if self._pending:
            self.notify(Header(self.new_id(), "cancel"), pack(CancelRequest()))
        if self.policy and self.policy.paused:  # Or `status` would show it until its time to reconnect ends.
            self.notify(Header(self.new_id(), "set_policy"), pack(PolicyState()))
        self._disconnect(lambda: Cancelled("the client was closed"))

    def _connect(self) -> None:
        if self._dealer is None:
            self._dealer = Dealer(
                self._address, self._key, "client.key", self._on_message, self._on_denied, self._resend
            )

    def _disconnect(self, error: Callable[[], Exception]) -> None:
        for pending in list(self._pending.values()):
            self._end(pending, error())
        if self._dealer:
            self._dealer.close(linger_ms=200)  # Time for the last cancel to leave.
            self._dealer = None

    def _on_denied(self, why: str) -> None:
        self._disconnect(lambda: Forbidden(why))

    def _send(self, pending: Pending) -> None:
        pending.retry = None
        # Left in libzmq's queue, it would run even after its caller had given up.
        if not self.connected or pending.outcome.done():
            return
        header = pending.header
        if pending.is_work:
            header.timeout = max(0.001, pending.deadline - self.clock.now())
        header.resent += pending.sent
        pending.sent = True
        self.notify(header, pending.payload)

    def _resend(self) -> None:
        """A new daemon knows nothing of our requests, and the old one ignores those that it has."""
        if self.policy:
            self.notify(Header(self.new_id(), "set_policy"), pack(self.policy))
        for pending in self._pending.values():
            if pending.retry is None:
                self._send(pending)

    def _on_message(self, frames: list[zmq.Frame]) -> None:
        if len(frames) != 3 or frames[0].bytes != SIGNATURE:
            return
        try:
            header: ReplyHeader = unpack(frames[1].bytes, ReplyHeader)
            pending = self._pending.get(header.id)
            if pending is None:
                return
            if header.kind in ("ok", "failed"):
                self._end(pending, (header.kind, frames[2].buffer))
            elif header.kind == "refused":
                self._on_refusal(pending, unpack(frames[2].bytes, Refusal))
            elif header.kind == "cancelled":
                self._end(pending, Cancelled("the request was cancelled"))
            elif header.kind == "generate" and pending.on_generate:
                pending.on_generate(pending, frames[2].buffer)
        except DecodeError:
            return  # Not from rolloutd. The request ends by its deadline.

    def _on_refusal(self, pending: Pending, refusal: Refusal) -> None:
        error = REFUSALS.get(refusal.code, Refused)(refusal.message, refusal.retry_after)
        pending.sent = False
        if isinstance(error, Overloaded) and self._retry_overloaded:
            hint = refusal.retry_after or 1.0
            # Backing off and spreading out keeps thousands of refused requests from coming back as one wave.
            delay = random.uniform(hint, 2 * max(hint, min(MAX_BACKOFF, hint * 1.3 ** min(pending.refusals, 50))))
            pending.refusals += 1
            left = pending.deadline - pending.clock.now()
            if hint < left / 2:
                pending.retry = pending.retry or self.loop.call_later(min(delay, left / 2), self._send, pending)
                return
        self._end(pending, error)

    def _expire(self, pending: Pending) -> None:
        if self._dealer:
            self._dealer.read_all()  # If the caller blocked the loop, the reply may have been here for minutes.
        if pending.outcome.done():
            return
        grace = ANSWER_GRACE if self.connected and pending.is_work else 0.0
        if wait := pending.clock.wait_for(pending.deadline + grace):  # Also what a pause has put the deadline off by.
            pending.timer = self.loop.call_later(wait, self._expire, pending)
            return
        advice = "Is `rolloutd serve` running at that address?"
        if self.connected:
            advice = "It is connected, but silent. If it is still loading, wait_ready() waits for it."
        pending.outcome.set_exception(Unreachable(f"no answer from {self._address} in {pending.timeout:g} s. {advice}"))

    def _end(self, pending: Pending, outcome: tuple[str, Any] | Exception) -> None:
        del self._pending[pending.header.id]
        if pending.outcome.done() or self.loop.is_closed():
            return
        if isinstance(outcome, Exception):
            pending.outcome.set_exception(outcome)
        else:
            pending.outcome.set_result(outcome)
