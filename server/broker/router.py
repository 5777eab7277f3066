"""A ROUTER socket as a set of peers, none of which can block the others or grow us without bound."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import zmq
from zmq.utils.monitor import parse_monitor_message

from ...protocol.frames import MAX_REPLY_BYTES
from ...system.sockets import Channel, Frames, keep_alive

# libzmq's limit counts messages, so it is kept low, and the rest wait where we can count their bytes.
LIBZMQ_QUEUE = 64
LINK_QUEUE = 1024  # What goes to a worker is bounded by its slots already.
STALLED_BYTES = 64 * 2**20
MESSAGE_OVERHEAD = 1024
RECONNECT_GRACE = 1.0  # For a peer that does not come back under the same routing id.
FLUSH_AGAIN = 0.002
_SRCFD = int(zmq.SRCFD)


@dataclass(slots=True, eq=False)
class Peer:
    router: "Router"
    route: bytes
    user: str  # ZAP's user id.
    number: int = field(default_factory=itertools.count().__next__)
    grace: float = RECONNECT_GRACE  # Seconds that it may be away before it counts as gone.
    fd: int = -1
    probe: Frames | None = None  # A message that this peer ignores.
    backlog: deque[Frames] = field(default_factory=deque)
    backlog_bytes: int = 0
    stalled: bool = False
    lost_at: float | None = None
    dropped: bool = False  # Its routing id may be another peer's by now, so nothing more is sent to it.

    def send(self, frames: Frames) -> None:
        self.router.post(self, frames)

    def try_send(self, frames: Frames) -> bool:
        try:
            self.router.channel.send((self.route, *frames))
        except zmq.Again:
            self.lost_at = None
            return False
        except zmq.ZMQError:
            self.lost_at = self.lost_at or time.monotonic()
            return False
        return True


class PeerListener(Protocol):
    def is_busy(self, peer: Peer) -> bool: ...

    def on_stalled(self, peer: Peer, stalled: bool) -> None: ...

    def on_gone(self, peer: Peer) -> None: ...


class Router:
    def __init__(
        self, socket: zmq.Socket, on_message: Callable[[Peer, list[Any]], None], listener: PeerListener
    ) -> None:
        """`socket` is not bound yet."""
        socket.router_mandatory = True  # Or messages to a slow or gone peer are dropped in silence.
        socket.router_handover = True
        socket.sndhwm = LIBZMQ_QUEUE
        socket.maxmsgsize = MAX_REPLY_BYTES  # Workers on other machines share the socket.
        socket.backlog = 4096
        keep_alive(socket)
        self._on_message = on_message
        self._listener = listener
        self._authenticated = bool(socket.curve_server)
        self._peers: dict[bytes, Peer] = {}
        self._outbox: list[tuple[Peer, Frames]] = []
        self._backlogged: set[Peer] = set()
        self._flush_timer: asyncio.TimerHandle | None = None
        self._maybe_disconnected: dict[Peer, int] = {}  # With the checks left for each.
        self._monitor = Channel(socket.get_monitor_socket(zmq.EVENT_DISCONNECTED), self._on_disconnect)
        self.channel = Channel(socket, self._receive, self._flush, routed=True)

    @property
    def flushed(self) -> bool:
        return not self._outbox and all(peer.lost_at for peer in self._backlogged)

    def post(self, peer: Peer, frames: Frames) -> None:
        """Queue a message until the batch that is being read has ended. Sent alone, each wakes libzmq's thread."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._send_outbox)
        self._outbox.append((peer, frames))

    def _send_outbox(self) -> None:
        outbox, self._outbox = self._outbox, []
        for peer, frames in outbox:
            if not peer.dropped and (peer.backlog or not peer.try_send(frames)):
                self._hold_back(peer, frames)

    def _hold_back(self, peer: Peer, frames: Frames) -> None:
        peer.backlog.append(frames)
        peer.backlog_bytes += _size(frames)
        if peer not in self._backlogged:
            self._backlogged.add(peer)
            self._flush_soon()
        if peer.backlog_bytes > STALLED_BYTES and not peer.stalled:
            self._set_stalled(peer, True)

    def check_peers(self, now: float) -> None:
        """Call a few times a second. Only a closed connection makes a peer gone; silence never does."""
        self._send_outbox()
        self._flush()
        for peer, checks in list(self._maybe_disconnected.items()):
            if not peer.backlog and peer.probe and self._listener.is_busy(peer) and peer.try_send(peer.probe):
                peer.lost_at = None
            self._maybe_disconnected[peer] = checks - 1
            if checks <= 1 and not peer.lost_at:
                del self._maybe_disconnected[peer]
        for peer in list(self._peers.values()):
            lost = peer.lost_at and now - peer.lost_at > peer.grace
            if lost or not (peer.backlog or self._listener.is_busy(peer)):
                self._drop(peer)

    def close(self, linger_ms: int = 0) -> None:
        if not self.channel.socket.closed:
            self._send_outbox()
            self.channel.socket.disable_monitor()
        if self._flush_timer:
            self._flush_timer.cancel()
        self._monitor.close()
        self.channel.close(linger_ms)

    def _receive(self, frames: list[Any]) -> None:
        route, first = frames.pop(0), frames[0]
        user = first.get("User-Id") if self._authenticated else ""
        peer = self._peers.get(route)
        if peer is not None and peer.user != user:
            self._drop(peer)  # Another key has taken this routing id, and must not get the first one's replies.
            peer = None
        if peer is None:
            peer = self._peers[route] = Peer(self, route, user)
        peer.fd = first.get(_SRCFD)
        peer.lost_at = None
        self._on_message(peer, frames)

    def _on_disconnect(self, frames: list[zmq.Frame]) -> None:
        fd = parse_monitor_message([frame.bytes for frame in frames])["value"]
        self.channel.read(limit=10_000)  # Its last messages may be what tells us of it.
        # The descriptor may be a new connection's by now, so only a failed send is proof.
        self._maybe_disconnected.update((peer, 5) for peer in self._peers.values() if peer.fd == fd)

    def _flush(self) -> bool:
        if not self._backlogged:
            return False
        for peer in list(self._backlogged):
            waiting = len(peer.backlog)
            while peer.backlog and peer.try_send(peer.backlog[0]):
                peer.backlog_bytes -= _size(peer.backlog.popleft())
                peer.lost_at = None
            if peer.stalled and peer.backlog_bytes < STALLED_BYTES // 2:
                self._set_stalled(peer, False)
            if not peer.backlog:
                self._backlogged.remove(peer)
            elif len(peer.backlog) < waiting:
                self._flush_soon()
        return True

    def _flush_soon(self) -> None:
        """Any call on the socket can swallow libzmq's word that a queue has room, so do not count on a wake-up."""
        if self._flush_timer:
            self._flush_timer.cancel()
        self._flush_timer = asyncio.get_running_loop().call_later(FLUSH_AGAIN, self._flush)

    def _set_stalled(self, peer: Peer, stalled: bool) -> None:
        peer.stalled = stalled
        # Later, as we may be in the middle of the scheduler's commands.
        asyncio.get_running_loop().call_soon(lambda: self._listener.on_stalled(peer, peer.stalled))

    def _drop(self, peer: Peer) -> None:
        del self._peers[peer.route]
        self._backlogged.discard(peer)
        self._maybe_disconnected.pop(peer, None)
        peer.backlog.clear()
        peer.dropped = True
        was_stalled, peer.stalled = peer.stalled, False
        if was_stalled or self._listener.is_busy(peer):
            self._listener.on_gone(peer)


def _size(frames: Frames) -> int:
    return MESSAGE_OVERHEAD + sum(map(len, frames))
