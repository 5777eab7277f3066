"""The two kinds of object that a tool server can be, each with its list of tools and a way to call one."""

import inspect
import signal
import time
import types
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from pydantic import ValidationError

from ...protocol.trace import Phase
from ...protocol.wording import describe, format_traceback
from ..scope.faults import find_failure, trace_error
from .functions import BadArguments, Signature, ToolError, signature_of
from .output import quick_output, read_output
from .served import Listed, Result, ServerCall

Caller = Callable[[ServerCall], Awaitable[Result]]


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

    async def _call(self, call: ServerCall) -> Result:
        try:
            signature = self.signatures.get(call.name)
            arguments = signature.bind(call.arguments) if signature else call.arguments
            # On the main thread, one at a time: state needs no lock, and what was made at load is on its own thread.
            with _interrupted_at(call.deadline):
                value = getattr(self.target, call.name)(**arguments)
            if inspect.isawaitable(value):
                value = await value
            if not call.by_model:
                return Result(value)
            output = quick_output(value) or read_output(value)
            return Result(output.text, images=output.images)
        except Exception as error:
            return _failed(error, str(error) if isinstance(error, ToolError) else describe(error))


def _failed(error: BaseException, text: str) -> Result:
    """The result of a call whose tool raised `error`. The model is told `text`, unless that is a Failure."""
    if find_failure(error):
        return Result(None, failure=trace_error(error, Phase.TOOL, "a tool"))
    return Result(text, failed=True, raised=type(error).__name__, traceback=format_traceback(error))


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
        # The SDK gives a client only text for an exception, so each is noted here, by tool, on its way out.
        self._raised: defaultdict[str, list[BaseException]] = defaultdict(list)
        if hasattr(server, "call_tool"):
            server.call_tool = partial(self._watch_tool, server.call_tool)
        else:
            server.middleware.append(self._watch_handler)

    async def _watch_tool(self, call_tool: Callable[..., Awaitable[Any]], name: str, *args: Any, **options: Any) -> Any:
        from mcp.server.mcpserver import exceptions as sdk

        try:
            return await call_tool(name, *args, **options)
        except sdk.ToolError as error:
            cause: BaseException = error
            while isinstance(cause, sdk.UnexpectedToolError) and cause.__cause__:
                cause = cause.__cause__
            rejected = cause is error and isinstance(error.__cause__, ValidationError)
            self._raised[name].append(BadArguments() if rejected else cause)
            raise sdk.ToolError(str(error)) from None  # The SDK would log each unexpected one, with no limit.

    async def _watch_handler(self, context: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
        try:
            return await call_next(context)
        except Exception as error:
            if context.method == "tools/call":
                self._raised[context.params["name"]].append(error)
            raise

    async def _call(self, client: Any, call: ServerCall) -> Result:
        from .mcp_connection import call_tool

        result = await call_tool(client, call)
        raised = self._raised.get(call.name)
        return _failed(raised.pop(0), result.value) if result.failed and raised else result

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[tuple[list[Listed], Caller]]:
        from mcp import Client

        from .mcp_connection import list_tools

        async with Client(self.server, cache=None, validate_tool_results=False) as client:
            yield await list_tools(client), partial(self._call, client)

    @classmethod
    async def warm_up(cls) -> None:
        """The SDK imports and builds much on first use, which every child would otherwise repeat."""
        from mcp.server import MCPServer

        async def echo(text: str) -> str:  # Async, because the SDK would run a plain function in a thread.
            return text

        server = MCPServer("warm-up")
        server.add_tool(echo)
        async with cls(server).connect() as (_, call):
            await call(ServerCall("echo", {"text": ""}, by_model=True))


Served = Methods | SDKServer
