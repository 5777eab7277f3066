"""A helper process, and the typed messages that it exchanges with its parent: one line of JSON for each."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from array import array
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Generic, TypeVar

from ..protocol.codec import EncodeError, from_json, to_json
from .linux import signal_on_parent_death

T = TypeVar("T")

_READ_BYTES = 2**18


class MessageSocket(Generic[T]):
    """One end of a Unix socket pair. `incoming` is the type of the other end's messages.

    Blocking code calls `send` and `receive`; code on an event loop calls `post` and `listen`. A write to a closed
    socket is dropped, since the next read reports the close by raising EOFError.
    """

    def __init__(self, end: socket.socket, incoming: Any, limit: int = sys.maxsize) -> None:
        end.set_inheritable(False)
        end.settimeout(None)
        self.socket = end
        self.inbox: deque[T] = deque()
        self.passed: deque[socket.socket] = deque()  # The sockets that came with messages, in order.
        self._incoming = incoming
        self._limit = limit
        self._unread = bytearray()
        self._unsent: deque[tuple[memoryview, socket.socket | None]] = deque()

    def send(self, message: Any) -> None:
        line = self._encode(message)
        with suppress(OSError):
            self.socket.sendall(line)

    def post(self, message: Any, passing: socket.socket | None = None) -> None:
        """Send without blocking. The socket in `passing` goes with the message, and is closed here once it has."""
        self._unsent.append((memoryview(self._encode(message)), passing))
        if len(self._unsent) == 1:
            self._flush()

    def receive(self) -> T:
        while not self.inbox:
            self.read()
        return self.inbox.popleft()

    async def listen(self) -> T:
        loop = asyncio.get_running_loop()
        self.socket.setblocking(False)
        while not self.inbox:
            try:
                self._take(await loop.sock_recv(self.socket, _READ_BYTES))
            except ConnectionError:
                raise EOFError from None
        return self.inbox.popleft()

    def read(self) -> None:
        """Move what has arrived to `inbox` and `passed`."""
        try:
            data, descriptors, _, _ = socket.recv_fds(self.socket, _READ_BYTES, 1)
        except ConnectionError:
            raise EOFError from None
        self.passed += (socket.socket(fileno=descriptor) for descriptor in descriptors)
        self._take(data)

    def hang_up(self) -> None:
        """Stop writing. The other end reads EOF, and can still answer."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Call only when nothing waits in `listen`."""
        if self._unsent:
            self.hang_up()
            self._flush()  # Every write now fails, which empties the queue.
        for end in (self.socket, *self.passed):
            end.close()

    def _encode(self, message: Any) -> bytes:
        line = to_json(message)
        if len(line) > self._limit:
            raise EncodeError(f"it takes {len(line)} bytes, and the limit is {self._limit}")
        return line + b"\n"

    def _take(self, data: bytes) -> None:
        if not data:
            raise EOFError
        self._unread += data
        if b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
            self.inbox += (from_json(bytes(line), self._incoming) for line in lines)

    def _flush(self) -> None:
        loop, descriptor = asyncio.get_running_loop(), self.socket.fileno()
        while self._unsent:
            data, passing = self._unsent[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [passing.fileno()]))] if passing else []
            try:
                sent = self.socket.sendmsg([data], rights, socket.MSG_DONTWAIT)
            except BlockingIOError:
                loop.add_writer(descriptor, self._flush)
                return
            except OSError:
                sent = len(data)
                self.hang_up()  # Otherwise the other end would wait for a message that was lost.
            if passing:
                passing.close()
            self._unsent[0] = data[sent:], None
            if sent == len(data):
                self._unsent.popleft()
        if descriptor >= 0:
            loop.remove_writer(descriptor)


class Helper(Generic[T]):
    """A child process that calls `connect_to_parent`. `replies` is the type of its messages."""

    def __init__(self, command: list[str], replies: Any, env: Mapping[str, str] | None = None, **popen: Any) -> None:
        ours, theirs = socket.socketpair()
        self.messages: MessageSocket[T] = MessageSocket(ours, replies)
        with theirs:
            try:
                self.process = subprocess.Popen(
                    [*command, str(theirs.fileno()), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=env,
                    start_new_session=True,  # Ctrl-C is for the parent, which may drain first.
                    **popen,
                )
            except BaseException:
                ours.close()
                raise

    async def stop(self, number: int | None = signal.SIGKILL, grace: float = 3.0) -> int:
        """Send a signal, kill the process if it outlasts `grace`, and give its exit code."""
        if number:
            self.process.send_signal(number)
        kill_at = time.monotonic() + grace
        while self.process.poll() is None:  # No thread: an exit would join it, and a second Ctrl-C must not wait.
            if time.monotonic() > kill_at:
                self.process.kill()
            await asyncio.sleep(0.005)
        self.messages.close()
        return self.process.returncode


def module_command(module: str) -> list[str]:
    # -P, or a user's random.py in the working folder would stand in for the library's.
    return [sys.executable, "-P", "-m", module]


def connect_to_parent(orders: Any, on_parent_death: int = signal.SIGKILL) -> MessageSocket[Any]:
    """A helper's end of the socket. `orders` is the type of the parent's messages."""
    descriptor, parent = map(int, sys.argv[-2:])
    signal_on_parent_death(on_parent_death, parent)
    return MessageSocket(socket.socket(fileno=descriptor), orders)
