"""The worker's end of the socket to a keeper."""

import asyncio
import itertools
import os
import socket
from collections.abc import Sequence
from typing import Any

from ..errors import SandboxError, SandboxGone
from . import wire

PATIENCE = 120  # Seconds. A keeper answers in milliseconds unless it is stuck.

Reply = asyncio.Future[tuple[Any, list[int]] | None]  # None: the keeper ended first


class KeeperLink:
    def __init__(self, name: str, channel: socket.socket) -> None:
        self._name = name
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._requests = itertools.count()
        self._waiting: dict[int, Reply] = {}
        self._hung_up = False
        self.ended = asyncio.Event()
        channel.setblocking(False)
        self._loop.add_reader(channel.fileno(), self._on_readable)

    async def send(self, method: str, *arguments: Any, fds: Sequence[int] = ()) -> tuple[int, Reply]:
        """If this is cancelled, nothing was sent."""
        request = next(self._requests)
        if self._hung_up or self.ended.is_set():
            raise self.gone()
        try:
            await send_when_free(self._channel, (request, method, arguments), fds)
        except OSError as error:
            if isinstance(error, ConnectionError) or self.ended.is_set():
                raise self.gone() from None
            raise SandboxError(f"sandbox {self._name} cannot be reached: {error}") from error
        reply = self._waiting[request] = self._loop.create_future()
        return request, reply

    async def call(self, method: str, *arguments: Any, fds: Sequence[int] = ()) -> tuple[Any, list[int]]:
        _, reply = await self.send(method, *arguments, fds=fds)
        try:
            async with asyncio.timeout(PATIENCE):
                answer = await reply
        except TimeoutError:
            raise SandboxError(f"sandbox {self._name} did not answer within {PATIENCE} s") from None
        except asyncio.CancelledError:
            if not reply.cancelled() and (answer := reply.result()):
                _close_all(answer[1])
            raise
        if answer is None:
            raise self.gone()
        return answer

    def hang_up(self) -> None:
        """The keeper then removes the sandbox and ends."""
        if not self._hung_up and not self.ended.is_set():
            self._channel.shutdown(socket.SHUT_WR)
        self._hung_up = True

    def gone(self) -> SandboxGone:
        return SandboxGone(f"sandbox {self._name} {'is closed' if self._hung_up else 'died'}")

    def abandon(self) -> None:
        if not self.ended.is_set():
            self.ended.set()
            self._loop.remove_reader(self._channel.fileno())
            self._channel.close()
            for reply in self._waiting.values():
                if not reply.done():
                    reply.set_result(None)
            self._waiting.clear()

    def _on_readable(self) -> None:
        try:
            (request, value), fds = wire.receive(self._channel)
        except BlockingIOError:
            return
        except (EOFError, OSError):
            self.abandon()
            return
        if (reply := self._waiting.pop(request)).done():
            _close_all(fds)
        else:
            reply.set_result((value, fds))


async def send_when_free(channel: socket.socket, message: Any, fds: Sequence[int]) -> None:
    for _ in range(PATIENCE * 100):
        try:
            return wire.send(channel, message, fds)
        except BlockingIOError:  # Only with hundreds of messages unread.
            await asyncio.sleep(0.01)
    raise TimeoutError(f"its socket stayed full for {PATIENCE} s")


def _close_all(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)
