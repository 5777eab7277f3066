"""ZeroMQ sockets on an event loop."""

import asyncio
import os
import socket as sockets
import stat
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from contextvars import copy_context
from typing import Any

import zmq
from zmq.backend import Socket as _Backend

from ..protocol.addresses import host_and_port
from ..protocol.keys import ClientKey
from .tasks import BackgroundTasks

_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_LAST, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_send: Any = _Backend.send
_recv: Any = _Backend.recv
_get: Any = _Backend.get

_GREETED, _HANGUP = zmq.EVENT_HANDSHAKE_SUCCEEDED, zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_NOT_LISTED, _WRONG_MECHANISM = zmq.EVENT_HANDSHAKE_FAILED_AUTH, zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_CLOSED = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
_WATCHED = _GREETED | _HANGUP | _NOT_LISTED | _WRONG_MECHANISM | _CLOSED
# A daemon that cannot decrypt our greeting just hangs up. So does one that is dying, hence more than once.
_HANGUPS_MEANING_WRONG_KEY = 10

Frames = Sequence[Any]  # bytes or zmq.Frame. A received Frame is sent on without a copy.
BATCH = 64  # Messages read before other sockets and timers get a turn.
TCP_KEEPALIVE = 30, 10, 3  # Seconds of silence before the first probe, seconds between probes, and their number.


class Channel:
    """Any ZeroMQ socket. `zmq.asyncio` makes a future for each message; draining a plain socket in batches, through
    the backend's methods and with plain ints for flags, costs several times less."""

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
        self._context = copy_context()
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
            if not self._loop.is_closed():
                self._loop.remove_reader(self.socket.fileno())
            self.socket.close(linger_ms)

    def _read_batch(self, limit: int) -> bool:
        """Says whether more messages may wait. Asking libzmq before each message costs a system call."""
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
            except Exception as error:  # Leaving the loop would lose the edge, and with it every later message.
                self._loop.call_exception_handler({"message": "a message could not be handled", "exception": error})
            if socket.closed:
                return False
        return True

    def _read_soon(self) -> None:
        self._will_read = True
        # Not in the sender's context, or a request that arrives now would inherit that rollout's variables.
        self._loop.call_soon(self.read, context=self._context)


def keep_alive(socket: zmq.Socket) -> None:
    """Have TCP find a dead machine. ZMTP's heartbeats could too, but they can abort a process whose queue is full."""
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = TCP_KEEPALIVE


def is_socket(path: str) -> bool:
    return os.path.lexists(path) and stat.S_ISSOCK(os.lstat(path).st_mode)


def is_listening(path: str) -> bool:
    with sockets.socket(sockets.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except (ConnectionRefusedError, FileNotFoundError):
            return False
        except OSError:
            pass  # Busy, or another user's.
        return True


class Dealer(Channel):
    """A connection to a daemon, from a client or a worker.

    `on_connected` is called after each handshake. `on_denied` gets the reason why the daemon refuses one, which names
    `key_file`. With `on_closed`, the socket does not reconnect.
    """

    def __init__(
        self,
        address: str,
        key: ClientKey | None,
        key_file: str,
        on_message: Callable[[list[Any]], None],
        on_denied: Callable[[str], None],
        on_connected: Callable[[], None] = lambda: None,
        on_closed: Callable[[], None] | None = None,
    ) -> None:
        self.connected = False
        self.address, self._key, self._key_file = address, key, key_file
        self._on_connected, self._on_denied, self._on_closed = on_connected, on_denied, on_closed
        self._hangups = 0  # In a row, by a live daemon.
        self._probes = BackgroundTasks()
        socket = zmq.Context().socket(zmq.DEALER)
        socket.routing_id = os.urandom(16).hex().encode()  # The same after a reconnect, so that our work stays ours.
        # libzmq's own thread then takes every reply, even while a trainer blocks its loop.
        socket.sndhwm = socket.rcvhwm = socket.linger = 0
        socket.ipv6 = "[" in address
        socket.connect_timeout = 10_000  # The kernel's own retries grow minutes apart.
        keep_alive(socket)
        if on_closed:
            socket.reconnect_ivl = -1
        if key:
            socket.curve_publickey, socket.curve_secretkey = key.public_key.encode(), key.secret_key.encode()
            socket.curve_serverkey = key.server_key.encode()
        self._greeted = False  # Since `on_connected` was last called.
        self._monitor = Channel(socket.get_monitor_socket(_WATCHED), self._on_event, self._after_events)
        super().__init__(socket, on_message)
        _dealers.add(self)
        socket.connect(address)

    def read_all(self) -> None:
        self.read(sys.maxsize)

    def close(self, linger_ms: int = 0) -> None:
        _dealers.discard(self)
        if not self._loop.is_closed():
            self._probes.cancel()
        self.socket.disable_monitor()
        self._monitor.close()
        super().close(linger_ms if self.connected else 0)
        self.socket.context.term()

    def _on_event(self, frames: list[zmq.Frame]) -> None:
        event = int.from_bytes(frames[0].bytes[:2], sys.byteorder)
        self.connected = event == _GREETED
        if self.connected:
            self._hangups, self._greeted = 0, True
        elif event == _HANGUP and not self._probes:
            self._probes.start(self._judge_hangup())
        elif event == _NOT_LISTED:
            why = "its key is not listed in server.key, or its address is" if self._key else "its address is"
            self._deny(f"refused this connection: {why} not in --allow. The daemon's log says more.")
        elif event == _WRONG_MECHANISM:
            self._deny_key("was started without --keys. Connect without a key, or restart it with --keys.")
        elif event & _CLOSED and self._on_closed:
            self._on_closed()

    def _after_events(self) -> bool:
        # Once, however many daemons came and went while the loop was blocked.
        if self._greeted and self.connected and not self.socket.closed:
            self._greeted = False
            self.read_all()  # What the last daemon answered need not be sent again.
            self._on_connected()
        return False

    async def _judge_hangup(self) -> None:
        # An SSH tunnel or a container's port hangs up too, while no daemon is behind it.
        self._hangups = self._hangups + 1 if await _greets(self.address) and not self.connected else 0
        if self._hangups >= _HANGUPS_MEANING_WRONG_KEY:
            self._deny_key("hangs up on this key. It was started without --keys, or has another daemon's server.key.")

    def _deny_key(self, why: str) -> None:
        needed = f"needs a key. Pass the {self._key_file} that `rolloutd keygen` made, with --key or as key=."
        self._deny(why if self._key else needed)

    def _deny(self, why: str) -> None:
        self._on_denied(f"the daemon at {self.address} {why}")


async def _greets(address: str) -> bool:
    """Whether a ZeroMQ socket is at this TCP address. One speaks first, with the byte 255."""
    with suppress(OSError, ValueError):  # An ipc:// address has no port, and takes no key.
        async with asyncio.timeout(10):
            reader, writer = await asyncio.open_connection(*host_and_port(address))
            with closing(writer):
                return await reader.read(1) == b"\xff"
    return False


def _drop_inherited_connections() -> None:
    """Close a forked child's copies of our connections. While a data loader held one, its trainer would seem alive."""
    addresses = {dealer.address for dealer in _dealers}
    _dealers.clear()
    timeout = sockets.getdefaulttimeout()
    sockets.setdefaulttimeout(None)  # Or wrapping a descriptor would make it non-blocking, for the parent too.
    for descriptor in map(int, os.listdir("/dev/fd") if addresses else ()):  # libzmq does not say which are its own.
        with suppress(OSError):
            inherited = sockets.socket(fileno=descriptor)
            try:
                peer = inherited.getpeername()
            finally:
                inherited.detach()
            if any(_is_at(peer, address) for address in addresses):
                with open(os.devnull) as nothing:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)
    sockets.setdefaulttimeout(timeout)


def _is_at(peer: Any, address: str) -> bool:
    if address.startswith("ipc://"):  # By name, as the daemon may know the folder by another path.
        return isinstance(peer, str) and os.path.basename(peer) == os.path.basename(address)
    host, port = host_and_port(address)
    return peer[1:2] == (port,) and peer[0] in [found[4][0] for found in sockets.getaddrinfo(host, port)]


_dealers: weakref.WeakSet[Dealer] = weakref.WeakSet()
os.register_at_fork(after_in_child=_drop_inherited_connections)
