"""A ZeroMQ socket on an event loop.

`zmq.asyncio` makes a future for each message. Draining a plain socket in batches, through the backend's methods
and with plain ints for flags, costs several times less.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import structlog
import zmq
from zmq.backend import Socket as _Backend

log = structlog.get_logger()

_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_LAST, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_send: Any = _Backend.send
_recv: Any = _Backend.recv
_get: Any = _Backend.get

Frames = Sequence[Any]  # bytes or zmq.Frame. A received Frame is sent on without a copy.
BATCH = 64  # Messages read before other sockets and timers get a turn.


class Channel:
    def __init__(
        self,
        socket: zmq.Socket,
        on_message: Callable[[list[Any]], None],
        on_wake: Callable[[], bool] | None = None,
        routed: bool = False,
    ) -> None:
        """`on_wake` is called when a full queue may have room again, and says whether it tried to send.

        With `routed`, a message's first frame is a ROUTER's routing id, and comes as bytes, which cost less.
        """
        self.socket = socket
        self._on_message = on_message
        self._on_wake = on_wake
        self._routed = routed
        self._loop = asyncio.get_running_loop()
        self._will_read = False
        self._loop.add_reader(socket.fileno(), self.read)
        self._read_soon()

    def send(self, frames: Frames) -> None:
        """Never blocks. On a ROUTER, raises zmq.Again for a slow peer and zmq.ZMQError for a gone one."""
        # The descriptor is edge-triggered, and a send can swallow the edge of a message that is waiting.
        if not self._will_read:
            self._read_soon()
        socket = self.socket
        for frame in frames[:-1]:
            _send(socket, frame, _MORE)
        _send(socket, frames[-1], _LAST)

    def read(self, limit: int = BATCH) -> None:
        socket = self.socket
        if socket.closed:
            return
        self._will_read = True
        more = _get(socket, _EVENTS) & _POLLIN and self._read_batch(limit)
        if self._on_wake and self._on_wake():
            more = _get(socket, _EVENTS) & _POLLIN
        self._will_read = False
        if more:
            self._read_soon()

    def close(self, linger_ms: int = 0) -> None:
        if not self.socket.closed:
            self._loop.remove_reader(self.socket.fileno())
            self.socket.close(linger_ms)

    def _read_batch(self, limit: int) -> bool:
        """Whether more may wait. Asking libzmq before each message would cost a system call each."""
        socket, routed = self.socket, self._routed
        for _ in range(limit):
            try:
                frames = [frame := _recv(socket, _LAST, routed)]
            except zmq.Again:
                return False
            if routed:
                frames.append(frame := _recv(socket, _LAST, False))
            while frame.more:
                frames.append(frame := _recv(socket, _LAST, False))
            try:
                self._on_message(frames)
            except Exception:  # Leaving the loop would lose the edge, and with it every later message.
                log.exception("a message could not be handled")
        return True

    def _read_soon(self) -> None:
        self._will_read = True
        self._loop.call_soon(self.read)
