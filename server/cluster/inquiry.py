"""Asks a daemon for its terms, and says why if it will not let this machine in."""

import asyncio
import contextlib
import sys

import msgspec
import structlog
import zmq

from ...protocol import link
from ...protocol.errors import SetupError, Unreachable
from ...system.sockets import Channel
from ..worker.spec import new_dealer

log = structlog.get_logger()

ASK_EVERY = 0.5
_SAY_WAITING_AFTER = 3.0
_AUTH, _PROTOCOL = zmq.EVENT_HANDSHAKE_FAILED_AUTH, zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_HANGUP, _GREETED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL, zmq.EVENT_HANDSHAKE_SUCCEEDED
# A daemon that cannot decrypt our greeting just hangs up. So does one that is dying, hence more than once.
_HANGUPS_MEANING_WRONG_KEY = 4  # At most one is counted for each ASK_EVERY.


class Inquiry:
    def __init__(self, address: str, key: dict[str, str] | None, env: str) -> None:
        self._address, self._key, self._env = address, key, env
        self._hung_up = False  # Since we last looked.
        self._hangups = 0  # In a row, by a live daemon.
        self._answer: asyncio.Future[link.Terms | str] = asyncio.get_running_loop().create_future()

    async def terms(self, patience: float) -> link.Terms:
        """Raises SetupError if refused, and Unreachable after `patience` seconds with no answer."""
        context = zmq.Context()
        dealer = new_dealer(context, self._address, self._key)
        dealer.immediate = True  # Or questions would pile up for a daemon that is away.
        dealer.connect_timeout = 3000  # The kernel's own retries grow minutes apart.
        monitor = Channel(dealer.get_monitor_socket(_AUTH | _PROTOCOL | _HANGUP | _GREETED), self._on_event)
        self._channel = Channel(dealer, self._on_answer)
        try:
            dealer.connect(self._address)
            answer = await self._keep_asking(patience)
        except zmq.ZMQError as error:
            raise SetupError(f"cannot connect to {self._address}: {error}") from None
        finally:
            dealer.disable_monitor()
            monitor.close()
            self._channel.close()
            context.term()
        if isinstance(answer, str):
            raise SetupError(f"the daemon at {self._address} {answer}")
        return answer

    async def _keep_asking(self, patience: float) -> link.Terms | str:
        loop = asyncio.get_running_loop()
        waiting = loop.call_later(_SAY_WAITING_AFTER, lambda: log.warning("waiting for the daemon", at=self._address))
        give_up = loop.time() + patience
        try:
            while not (await asyncio.wait([self._answer], timeout=ASK_EVERY))[0]:
                if loop.time() > give_up:
                    raise Unreachable(
                        f"no daemon at {self._address} was ready for workers within {patience:g} s. "
                        "Check --connect and the daemon's --bind, or raise --wait."
                    )
                self._ask()
                if self._hung_up:
                    await self._judge_hangup()
        finally:
            waiting.cancel()
        return self._answer.result()

    async def _judge_hangup(self) -> None:
        """An SSH tunnel or a container's port hangs up too, while no daemon is behind it."""
        self._hung_up = False
        self._hangups = self._hangups + 1 if await _greets(self._address) else 0
        if self._hangups >= _HANGUPS_MEANING_WRONG_KEY:
            self._settle(self._wrong_key())

    def _ask(self) -> None:
        if self._channel.socket.poll(0, zmq.POLLOUT):
            self._channel.send((link.LINK, msgspec.msgpack.encode(link.Inquire(self._env))))
        self._channel.read()

    def _on_answer(self, frames: list[zmq.Frame]) -> None:
        try:
            answer = msgspec.msgpack.decode(frames[0].bytes, type=link.Terms | link.Stop)
        except msgspec.DecodeError:
            self._settle("does not speak as this release does. Run the same release of rolloutd on both machines.")
            return
        if isinstance(answer, link.Terms):
            self._settle(answer)
        elif answer.refusal:
            self._settle(f"refused this machine: {answer.refusal}")

    def _on_event(self, frames: list[zmq.Frame]) -> None:
        event = int.from_bytes(frames[0].bytes[:2], sys.byteorder)
        self._hung_up = event == _HANGUP
        if event == _GREETED:
            self._hangups = 0
            self._ask()
        elif event == _AUTH:
            self._settle("refused this machine: its key is not listed in server.key, or its address is not in --allow.")
        elif event == _PROTOCOL:
            self._settle(self._wrong_key())

    def _wrong_key(self) -> str:
        if not self._key:
            return "needs a key. Pass the worker.key that `rolloutd keygen` made, with --key."
        # The two cannot be told apart: a daemon without keys may hang up before its greeting is read.
        return "hangs up on this key. Either it was started without --keys, or the key was made for another daemon."

    def _settle(self, answer: link.Terms | str) -> None:
        if not self._answer.done():
            self._answer.set_result(answer)


async def _greets(address: str) -> bool:
    """Whether a ZeroMQ socket is at this TCP address. One speaks first, with the byte 255."""
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    with contextlib.suppress(OSError, ValueError):  # An ipc:// address has no port, and takes no key.
        async with asyncio.timeout(3):
            reader, writer = await asyncio.open_connection(host.strip("[]"), int(port))
            with contextlib.closing(writer):
                return await reader.read(1) == b"\xff"
    return False
