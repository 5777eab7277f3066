"""Loading a tool server's code, and answering one rollout's calls with it."""

import asyncio
import importlib
import inspect
import os
import signal
import socket
import sys
import time
import traceback
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial, reduce
from typing import Any

from ...protocol import codec
from ...protocol.wording import clip, describe, leaves
from ..scope.faults import find_failure
from .functions import Signature, signature_of
from .tool import MAX_RESULT, ToolError, as_text
from .wire import MAX_MESSAGE_BYTES, Call, Listed, Message, Result, Spec, frame

Caller = Callable[[Call], Awaitable[Result]]


class Methods:
    """A plain object, whose public methods are the tools."""

    grace = 0.0

    def __init__(self, target: object) -> None:
        self.target = target
        self.signatures: dict[str, Signature] = {}
        for name in dict.fromkeys(name for cls in type(target).__mro__ for name in vars(cls)):
            member = inspect.getattr_static(target, name)  # Reading a property would run it.
            if not name.startswith("_") and isinstance(member, types.FunctionType | staticmethod | classmethod):
                self.signatures[name] = signature_of(getattr(target, name))
                if supplied := self.signatures[name].supplied:
                    raise TypeError(f"{name} runs in another process, so it cannot take `{next(iter(supplied))}`")
        if not self.signatures:
            raise TypeError(f"a {type(target).__name__} has no public methods to be tools, and is no MCP server")

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[tuple[list[Listed], Caller]]:
        yield [Listed(name, s.description, s.parameters) for name, s in self.signatures.items()], self._call

    async def _call(self, call: Call) -> Result:
        try:
            signature = self.signatures.get(call.name)
            arguments = signature.bind(call.arguments) if signature else call.arguments
            # On the main thread, one at a time: state needs no lock, and what was made at load is on its own thread.
            with _interrupted_at(call.deadline):
                value = getattr(self.target, call.name)(**arguments)
            if inspect.isawaitable(value):
                value = await value
            return Result(clip(as_text(value), MAX_RESULT) if call.by_model else value)
        except Exception as error:
            if find_failure(error):
                raise
            return Result(str(error) if isinstance(error, ToolError) else describe(error), failed=True)


class Late(BaseException):
    """Stops a plain method at its deadline. `except Exception` must not catch it."""


@contextmanager
def _interrupted_at(deadline: float | None) -> Iterator[None]:
    if deadline is None:
        yield
        return
    if (seconds := deadline - time.monotonic()) <= 0:
        raise Late

    def interrupt(*_: object) -> None:
        raise Late

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class SDKServer:
    """A server written on the MCP SDK. Its lifespan runs in each child."""

    grace = 2.0  # Seconds for the end of its lifespan.

    def __init__(self, server: Any) -> None:
        self.server = server

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[tuple[list[Listed], Caller]]:
        from mcp import Client

        from .mcp_calls import call_tool, list_tools

        async with Client(self.server, cache=None, validate_tool_results=False) as client:
            yield await list_tools(client), partial(call_tool, client)

    @classmethod
    async def warm_up(cls) -> None:
        """The SDK imports and builds much on first use, which every child would otherwise repeat."""
        from mcp.server import MCPServer

        async def echo(text: str) -> str:  # Async, because the SDK would run a plain function in a thread.
            return text

        server = MCPServer("warm-up")
        server.add_tool(echo)
        async with cls(server).connect() as (_, call):
            await call(Call("echo", {"text": ""}, by_model=True))


Served = Methods | SDKServer


def load(spec: Spec) -> Served:
    sys.path[:] = spec.path
    target = reduce(getattr, spec.name.split("."), _import(spec))
    if inspect.isclass(target) or inspect.isfunction(target):
        if inspect.iscoroutinefunction(target):
            raise TypeError(f"{spec.name} is async, but a tool server is made before there is an event loop; use def")
        target = target(**spec.options)
    elif spec.options:
        raise TypeError(f"{spec.name} is already made, so it takes no options; name its class or a function")
    sdk = sys.modules.get("mcp.server")
    if sdk and isinstance(target, (sdk.MCPServer, sdk.Server)):
        asyncio.run(SDKServer.warm_up())
        return SDKServer(target)
    return Methods(target)


def explain(error: BaseException) -> str:
    """The cause first, because a trace keeps only so much of it."""
    return f"{describe(error)}\n{''.join(traceback.format_exception(next(leaves(error)), limit=-4))[-1500:]}"


def _import(spec: Spec) -> Any:
    if spec.file is None or spec.code is None:
        return importlib.import_module(spec.module)
    module = sys.modules[spec.module] = types.ModuleType(spec.module)
    module.__file__ = spec.file
    exec(compile(spec.code, spec.file, "exec", dont_inherit=True), vars(module))
    return module


def serve(served: Served, link: socket.socket) -> None:
    """Returns when the worker hangs up."""
    asyncio.new_event_loop().run_until_complete(_serve(served, link))


async def _serve(served: Served, link: socket.socket) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=link, limit=MAX_MESSAGE_BYTES)
    running: set[asyncio.Task[None]] = set()

    def report(error: BaseException) -> None:
        writer.write(frame(Message(fault=explain(error))))

    async def answer(caller: Caller, call: Call) -> None:
        try:
            async with asyncio.timeout_at(call.deadline):
                result = await caller(call)
        except (Late, TimeoutError):
            result = Result(None, late=True)
        except BaseException as error:
            report(error)
            return
        try:
            writer.write(frame(Message(id=call.id, result=result)))
        except codec.EncodeError as error:
            writer.write(frame(Message(id=call.id, result=Result(f"The result cannot be sent: {error}", failed=True))))

    try:
        async with served.connect() as (tools, caller):
            writer.write(frame(Message(tools=tools, pid=os.getpid())))
            with suppress(ConnectionError, asyncio.IncompleteReadError):
                while True:
                    task = asyncio.create_task(answer(caller, codec.from_json(await reader.readuntil(), Call)))
                    running.add(task)
                    task.add_done_callback(running.discard)
            for task in running:
                task.cancel()
    except Exception as error:
        report(error)
