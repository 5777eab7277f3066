"""The worker's side of a tool server: its template, and one rollout's fork of that."""

import asyncio
import itertools
import os
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from ...protocol import codec
from ...protocol.errors import Failure, SetupError
from ...protocol.redaction import declared
from ...system.folders import remove_tree
from ...system.helper import MessageSocket, module_command
from ...system.tasks import BackgroundTasks
from ...system.template import Template
from .served import MAX_MESSAGE_BYTES, Listed, Result, ServerCall, broken, timed_out, unsendable

INHERITED = ("HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "LOGNAME", "PATH", "TZ", "USER")
INHERITED += ("PYTHONHASHSEED", "PYTHONPATH")
CLEANUP_SECONDS = 30


class ServerSpec(Struct):
    """Where a tool server's code is."""

    name: str  # Its qualified name in the module.
    module: str
    file: str | None = None
    code: bytes | None = None  # The file as the environment loaded it: a later edit must wait for a reload.
    path: list[str] = []
    options: dict[str, Any] = {}


class ForkReply(Struct, omit_defaults=True):
    """A fork sends its tools once, under the id 0, and then a result for each call."""

    tools: list[Listed] = []
    id: int = 0
    result: Result | None = None
    fault: str | None = None  # The server is broken.


class ServerTemplate:
    """A process that has loaded the server, or is loading it, and the folder that holds its forks' folders."""

    def __init__(self, spec: ServerSpec, env: dict[str, str], parent: Path) -> None:
        self.label = f"tool server {spec.name}"
        parent.mkdir(parents=True, exist_ok=True)
        self.root = Path(tempfile.mkdtemp(prefix="tools-", dir=parent)).absolute()
        self.names = map(str, itertools.count(1))
        env = {name: os.environ[name] for name in INHERITED if name in os.environ} | declared() | env
        command = module_command(f"{__package__}.child")
        self.process = Template(self.label, command, codec.pack((spec, self.root, declared())), env, stdout=2)

    async def wait_loaded(self) -> float:
        """Gives the seconds that a fork needs to end in good order."""
        try:
            return (await self.process.loaded()).info
        except SetupError as error:
            raise broken(self.label, f"could not be loaded: {error}", retryable=False) from None

    async def aclose(self) -> None:
        await self.process.aclose()
        await asyncio.to_thread(remove_tree, self.root)


class Fork:
    """One rollout's copy of a server. It has a socket of its own, so no other rollout's fork or call can delay it."""

    def __init__(self, template: ServerTemplate, timeout: float, on_failure: Callable[[Failure], object]) -> None:
        self.label = template.label
        self.folder = template.root / next(template.names)
        self.tools: list[Listed] = []
        self._template = template
        self._timeout = timeout
        self._on_failure = on_failure
        self._failure: Failure | None = None
        self._ids = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[ForkReply | Failure]] = {}
        self._exited: asyncio.Future[str] | None = None
        self._listening = BackgroundTasks()

    async def start(self) -> None:
        self._grace = await self._template.wait_loaded()
        ours, theirs = socket.socketpair()
        self._messages: MessageSocket[ForkReply] = MessageSocket(ours, ForkReply, MAX_MESSAGE_BYTES)
        self._exited = self._template.process.fork(self.folder.name, link=theirs)
        self._exited.add_done_callback(lambda exited: self._fail(broken(self.label, exited.result())))
        self._listening.start(self._listen())
        self.tools = (await self._reply_to(0)).tools

    async def call(self, call: ServerCall) -> Result:
        if self._failure:
            raise self._failure
        call.id = next(self._ids)
        try:
            self._messages.post(call)
            async with asyncio.timeout(self._timeout):
                return (await self._reply_to(call.id)).result or Result(None)
        except codec.EncodeError as error:
            return unsendable(error)
        except TimeoutError:
            raise self._fail(timed_out(self.label, f"answer a call of {call.name}", self._timeout)) from None

    async def aclose(self) -> None:
        """Hang up, wait until the template has ended the fork's processes, and remove its folder."""
        self._on_failure = lambda _: None
        if self._exited is None:
            return
        self._messages.hang_up()
        self._template.process.kill(self.folder.name, after=self._grace)
        await asyncio.wait([self._exited], timeout=CLEANUP_SECONDS)
        await self._listening.aclose()
        self._messages.close()
        if self.folder.exists():
            await asyncio.to_thread(remove_tree, self.folder)

    async def _reply_to(self, call_id: int) -> ForkReply:
        self._waiting[call_id] = asyncio.get_running_loop().create_future()
        try:
            if isinstance(reply := await self._waiting[call_id], Failure):
                raise reply
            return reply
        finally:
            del self._waiting[call_id]

    async def _listen(self) -> None:
        with suppress(EOFError, codec.DecodeError):
            while True:
                reply = await self._messages.listen()
                if reply.fault:
                    self._fail(broken(self.label, f"failed: {reply.fault}", retryable=False))
                elif (waiter := self._waiting.get(reply.id)) and not waiter.done():
                    waiter.set_result(reply)
        self._template.process.kill(self.folder.name, after=self._grace)  # Its exit then gives the cause.

    def _fail(self, failure: Failure) -> Failure:
        self._failure = self._failure or failure
        self._on_failure(self._failure)  # Even between calls: its work may be half done, and a reward would score that.
        for waiter in self._waiting.values():
            if not waiter.done():
                waiter.set_result(self._failure)
        return self._failure
