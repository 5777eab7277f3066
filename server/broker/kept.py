"""Replies that are kept for a while after they were sent, in case a cut connection lost them."""

from collections import OrderedDict
from typing import NamedTuple

import msgspec

from ...protocol.frames import Header
from ...system.sockets import Frames
from .router import MESSAGE_OVERHEAD, Peer

MAX_BYTES = 256 * 2**20
WORTH_KEEPING = 0.5  # Seconds that a request took. A quicker one is cheap to run again.
_RECEIVE_BUFFER = 8192  # libzmq's. A smaller frame would keep all of the buffer that it came in.


class _Kept(NamedTuple):
    header: Header
    payload_hash: int
    frames: Frames
    size: int
    expires: float


def lasting(header: Header) -> Header:
    """The fields that stay the same when a request is sent again."""
    return msgspec.structs.replace(header, timeout=None, resent=0)


class KeptReplies:
    """Clients confirm nothing, so a reply goes when its client's time to reconnect is over, or to make room."""

    def __init__(self) -> None:
        self._replies: OrderedDict[tuple[bytes, str, str], _Kept] = OrderedDict()
        self._bytes = 0

    def keep(self, peer: Peer, header: Header, payload: bytes, frames: Frames, now: float) -> None:
        key, size = (peer.route, peer.user, header.id), MESSAGE_OVERHEAD + sum(map(len, frames))
        frames = [bytes(frame) if len(frame) < _RECEIVE_BUFFER else frame for frame in frames]
        if earlier := self._replies.pop(key, None):
            self._bytes -= earlier.size
        self._replies[key] = _Kept(lasting(header), hash(payload), frames, size, now + peer.grace)
        self._bytes += size
        self.expire(now)

    def find(self, peer: Peer, header: Header, payload: bytes) -> Frames | None:
        kept = self._replies.get((peer.route, peer.user, header.id))
        return kept.frames if kept and (kept.header, kept.payload_hash) == (lasting(header), hash(payload)) else None

    def expire(self, now: float) -> None:
        while self._replies and (self._bytes > MAX_BYTES or next(iter(self._replies.values())).expires < now):
            self._bytes -= self._replies.popitem(last=False)[1].size
