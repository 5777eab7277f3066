"""The worker's side of a tool server: the template process, and one rollout's fork of it."""

import asyncio
import itertools
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import structlog

from ...protocol import codec
from ...protocol.errors import Failure
from ...system.folders import remove_tree
from .served import broken, timed_out
from .wire import SPEC_FILE, Call, Listed, Loaded, Message, Result, Spec, frame

log = structlog.get_logger()

INHERITED = (
    "HOME",
    "LANG",
    "LC_ALL",
    "LD_LIBRARY_PATH",
    "LOGNAME",
    "PATH",
    "PYTHONHASHSEED",
    "PYTHONPATH",
    "TZ",
    "USER",
)
# A thread pool that a library starts at import would rule out forking.
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
CLEANUP_SECONDS = 30


class Template:
    """A process that has loaded the server, or is loading it. It ends when `aclose` is called or the worker dies."""

    def __init__(self, spec: Spec, env: dict[str, str], parent: Path) -> None:
        self.label = f"tool server {spec.name}"
        parent.mkdir(parents=True, exist_ok=True)
        self.root = Path(tempfile.mkdtemp(prefix="tools-", dir=parent)).absolute()
        (self.root / SPEC_FILE).write_bytes(codec.pack(spec))
        self._names = itertools.count(1)
        self._loaded: asyncio.Future[Loaded] = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        inherited = {name: os.environ[name] for name in INHERITED if name in os.environ}
        self._watching = asyncio.create_task(self._watch())
        self._running = asyncio.create_task(self._run(theirs, inherited | ONE_THREAD | env))

    @property
    def usable(self) -> bool:
        return not self._closing.is_set()

    async def _watch(self) -> None:
        with suppress(OSError):
            while data := await asyncio.get_running_loop().sock_recv(self._control, 65536):
                loaded = codec.unpack(data, Loaded)
                self._loaded.set_result(loaded)
                if loaded.threads > 1:
                    log.warning(
                        "a tool server started threads while it loaded, so it is loaded afresh for each rollout",
                        server=self.label,
                        threads=loaded.threads,
                    )
                if loaded.error:
                    break
        self._closing.set()

    async def _run(self, theirs: socket.socket, env: dict[str, str]) -> None:
        try:
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-Pum", f"{__package__}.template", self.root, str(theirs.fileno())),
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=2,
                    env=env,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            await self._closing.wait()
            self._control.shutdown(socket.SHUT_WR)
            if self._loaded.done():
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), CLEANUP_SECONDS)
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            error = f"its process ended with code {await process.wait()}"
        except (OSError, ValueError) as cause:
            error = str(cause)
        self._closing.set()
        self._watching.cancel()
        await asyncio.wait([self._watching])
        self._control.close()
        if not self._loaded.done():
            self._loaded.set_result(Loaded(error=error))
        await asyncio.to_thread(remove_tree, self.root)

    def new_folder(self) -> Path:
        return self.root / str(next(self._names))

    async def fork(self, link: socket.socket, folder: Path) -> None:
        """Ask for a child that serves on `link`."""
        if error := (await asyncio.shield(self._loaded)).error:
            raise broken(self.label, f"could not be loaded: {error}", retryable=False)
        while True:
            try:
                socket.send_fds(self._control, [folder.name.encode()], [link.fileno()])
                return
            except BlockingIOError:  # Hundreds of forks are queued.
                await asyncio.sleep(0.05)
            except OSError as error:
                raise broken(self.label, f"lost its template process: {error}") from None

    async def aclose(self) -> None:
        self._closing.set()
        await asyncio.shield(self._running)


class Fork(asyncio.Protocol):
    """One rollout's child. It has a socket of its own, so no other rollout's fork or call can delay it."""

    def __init__(self, template: Template, timeout: float, on_failure: Callable[[Failure], None]) -> None:
        self.label = template.label
        self.folder = template.new_folder()
        self.tools: list[Listed] = []
        self.failure: Failure | None = None
        self._template = template
        self._timeout = timeout
        self._on_failure = on_failure
        self._closing = False
        self._ids = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Message | None]] = {}
        self._buffer = bytearray()
        self._socket: socket.socket | None = None
        self._transport: asyncio.Transport | None = None
        self._pid = 0
        self._reaped = False
        self._lost = asyncio.Event()

    async def start(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            await self._template.fork(theirs, self.folder)
        hello = self._waiting[0] = asyncio.get_running_loop().create_future()
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._socket.dup())
        self.tools = self._checked(await hello).tools or []

    async def call(self, call: Call) -> Result:
        if self.failure:
            raise self.failure
        assert self._transport is not None
        call.id = next(self._ids)
        try:
            self._transport.write(frame(call))
        except codec.EncodeError as error:
            return Result(f"The arguments cannot be sent: {error}", failed=True)
        reply = self._waiting[call.id] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(self._timeout):
                return self._checked(await reply).result or Result(None)
        except TimeoutError:
            raise self._fail(timed_out(self.label, f"answer a call of {call.name}", self._timeout)) from None
        finally:
            del self._waiting[call.id]

    def _checked(self, message: Message | None) -> Message:
        if message is None:
            assert self.failure is not None
            raise self.failure
        return message

    def _fail(self, failure: Failure) -> Failure:
        self.failure = self.failure or failure
        if not self._closing:  # Even between calls: the folder goes too, and a reward would read that as a 0.
            self._on_failure(self.failure)
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_result(None)
        return self.failure

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        if b"\n" not in data:
            return
        *lines, self._buffer = self._buffer.split(b"\n")
        for line in lines:
            with suppress(codec.DecodeError):  # Half a line from a child that died; the template's word follows.
                self._receive(codec.from_json(bytes(line), Message))

    def _receive(self, message: Message) -> None:
        self._pid = self._pid or message.pid
        if message.ended:
            self._reaped = True
            self._fail(broken(self.label, message.ended))
        elif message.fault:
            self._fail(broken(self.label, f"failed: {message.fault}", retryable=False))
        elif (reply := self._waiting.get(message.id)) and not reply.done():
            reply.set_result(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail(broken(self.label, "lost its process"))
        self._lost.set()

    async def aclose(self) -> None:
        """Hang up, and wait until the template has removed the child's processes and folder."""
        self._closing = True
        if self._socket is None:
            return
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        if self._transport is None:
            return
        with suppress(TimeoutError):
            await asyncio.wait_for(self._lost.wait(), CLEANUP_SECONDS)
        self._transport.abort()
        if self._pid and not self._reaped:  # The template died, and took only the child itself with it.
            with suppress(OSError):
                os.killpg(self._pid, signal.SIGKILL)
