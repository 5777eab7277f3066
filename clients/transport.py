"""A DEALER socket on the event loop, and whether a daemon is at its other end."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable

import zmq

from ..protocol.keys import ClientKey

_EVENTS, _POLLIN, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE)
_WATCHED = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
# A daemon that cannot decrypt our greeting just hangs up. So does one that is dying, hence more than once.
_HANGUPS_MEANING_WRONG_KEY = 10


class Transport:
    def __init__(
        self,
        address: str,
        key: ClientKey | None,
        on_message: Callable[[list[zmq.Frame]], None],
        on_connected: Callable[[], None],
        on_denied: Callable[[str], None],
    ) -> None:
        self.connected = False
        self._address, self._key = address, key
        self._on_message, self._on_connected, self._on_denied = on_message, on_connected, on_denied
        self._hangups = 0  # In a row, by a live daemon.
        self._judging: asyncio.Task[None] | None = None
        self._will_read = False
        self._loop = asyncio.get_running_loop()
        self._context = zmq.Context()
        self._socket = socket = self._context.socket(zmq.DEALER)
        socket.routing_id = os.urandom(16).hex().encode()  # The same after a reconnect, so that our work stays ours.
        # libzmq's own thread then takes every reply, even while the trainer blocks its loop.
        socket.sndhwm = socket.rcvhwm = socket.linger = 0
        socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 30
        socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = 10, 3
        socket.ipv6 = "[" in address
        if key:
            socket.curve_publickey, socket.curve_secretkey = key.public_key.encode(), key.secret_key.encode()
            socket.curve_serverkey = key.server_key.encode()
        self._monitor = socket.get_monitor_socket(_WATCHED)
        socket.connect(address)
        self._loop.add_reader(socket.fileno(), self.read)
        self._loop.add_reader(self._monitor.fileno(), self._read_events)
        self._loop.call_soon(self._read_events)

    def send(self, signature: bytes, header: bytes, payload: bytes) -> None:
        send = self._socket.send
        send(signature, _MORE)
        send(header, _MORE)
        send(payload)
        if not self._will_read:  # The descriptor is edge-triggered, and a send can swallow a reply's edge.
            self._will_read = True
            self._loop.call_soon(self.read)

    def read(self) -> None:
        socket = self._socket
        self._will_read = True
        try:
            while not socket.closed and socket.get(_EVENTS) & _POLLIN:  # pyright: ignore[reportOperatorIssue]
                frames = [frame := socket.recv(copy=False)]
                while frame.more:
                    frames.append(frame := socket.recv(copy=False))
                self._on_message(frames)
        finally:
            self._will_read = False

    def close(self) -> None:
        if not self._loop.is_closed():
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_reader(self._monitor.fileno())
            if self._judging:
                self._judging.cancel()
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close(200 if self.connected else 0)  # Time for the last cancel to leave.
        self._context.term()

    def _read_events(self) -> None:
        reconnected = False
        while not self._monitor.closed and self._monitor.poll(0):
            event = int.from_bytes(self._monitor.recv_multipart()[0][:2], sys.byteorder)
            self.connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            if self.connected:
                self._hangups, reconnected = 0, True
            elif denial := self._denial(event):
                self._on_denied(denial)
            elif event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL and self._key and not self._judging:
                self._judging = self._loop.create_task(self._judge_hangup())
        # Once, however many daemons came and went while the loop was blocked.
        if reconnected and self.connected:
            self.read()  # What the last daemon answered need not be sent again.
            self._on_connected()

    async def _judge_hangup(self) -> None:
        """An SSH tunnel or a container's port hangs up too, while no daemon is behind it."""
        self._hangups = self._hangups + 1 if await _greets(self._address) and not self.connected else 0
        self._judging = None
        if self._hangups >= _HANGUPS_MEANING_WRONG_KEY:
            daemon = f"the daemon at {self._address}"
            self._on_denied(f"{daemon} hangs up on this key. It was probably made for another daemon's server.key.")

    def _denial(self, event: int) -> str | None:
        daemon = f"the daemon at {self._address}"
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            why = "its key is not listed in server.key, or its address" if self._key else "its address is"
            return f"{daemon} refused this client: {why} not in --allow. The daemon's log says more."
        if event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:
            if self._key:
                return f"{daemon} does not use keys. Connect without one, or start it with --keys."
            return f"{daemon} needs a key. Pass the client.key that `rolloutd keygen` made, as key= or --key."
        return None


async def _greets(address: str) -> bool:
    """Whether a ZeroMQ socket is at this TCP address. One speaks first, with the byte 255."""
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    try:
        async with asyncio.timeout(10):
            reader, writer = await asyncio.open_connection(host.strip("[]"), int(port))
            with contextlib.closing(writer):
                return await reader.read(1) == b"\xff"
    except OSError:
        return False
