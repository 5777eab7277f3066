"""One rollout's use of a server's tools, whether the server is a fork or an MCP connection."""

import asyncio
import math
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol, overload

from msgspec import Struct

from ...protocol.errors import Failure, SetupError
from ...protocol.trace import Phase, TraceError
from ..scope.scope import Handle, Scope
from .functions import BadArguments, ServerToolError
from .output import ToolOutput
from .tool import Tool, Toolset

MIN_START_SECONDS = 120.0
MAX_MESSAGE_BYTES = 64 * 2**20


class Listed(Struct):
    name: str
    description: str
    parameters: dict[str, Any]


class ServerCall(Struct):
    name: str
    arguments: dict[str, Any]
    by_model: bool  # The model gets text; the environment gets the value.
    deadline: float | None = None  # By `time.monotonic`, which all processes share.
    id: int = 0


class Result(Struct):
    value: Any
    failed: bool = False  # The tool's own error, and `value` is its text.
    late: bool = False  # It was stopped at the call's deadline.
    images: tuple[str, ...] = ()  # For the model, beside the text.
    raised: str = ""  # If it failed: the name of the exception, where known.
    traceback: str | None = None
    failure: TraceError | None = None  # The tool raised Failure.


def unsendable(error: Exception) -> Result:
    return Result(f"The arguments cannot be sent: {error}", failed=True, raised=BadArguments.__name__)


def start_seconds(timeout: float) -> float:
    """The time limit for a server's start. A short limit for calls must not rule out a slow load."""
    return max(MIN_START_SECONDS, timeout)


def broken(label: str, what: str, *, retryable: bool = True) -> Failure:
    return Failure(f"{label} {what}", phase=Phase.TOOL, code="tool_server", retryable=retryable)


def timed_out(label: str, to_do: str, seconds: float) -> Failure:
    return broken(label, f"did not {to_do} in {seconds:g} s. If it needs longer, raise its `timeout`.")


class ServerLink(Protocol):
    """A way to a server. Only a tool's own error is a result; any other fault is raised as a Failure."""

    label: str
    tools: list[Listed]

    @property
    def folder(self) -> Path | None: ...
    async def start(self) -> None: ...
    async def call(self, call: ServerCall) -> Result: ...
    async def aclose(self) -> None: ...


class OpenTools(Sequence[Tool]):
    """A server's tools, open for one rollout and its rewards."""

    def __init__(self, link: ServerLink, scope: Scope) -> None:
        self._link = link
        self._scope = scope
        self._closed = False
        self._tools: list[Tool] = []

    @property
    def folder(self) -> Path:
        """A tool server's working folder for this rollout."""
        if self._link.folder is None:
            raise AttributeError(f"{self._link.label} has no folder; only a ToolServer does")
        return self._link.folder

    async def call(self, name: str, /, **arguments: Any) -> Any:
        """Call a tool as the environment, unseen by the model. Gives its value, or raises ToolError."""
        return await self._send(name, False, arguments)

    async def _start(self, seconds: float) -> None:
        self._scope.on_teardown(self._close)  # First, because a cancel can land in the middle of the start.
        try:
            await asyncio.wait_for(self._link.start(), seconds)
        except TimeoutError:
            raise timed_out(self._link.label, "start", seconds) from None
        for each in self._link.tools:
            self._tools.append(Tool(each.name, each.description, each.parameters, partial(self._send, each.name, True)))

    async def _close(self) -> None:
        self._closed = True
        await self._link.aclose()

    async def _send(self, name: str, by_model: bool, arguments: dict[str, Any]) -> Any:
        if self._closed:
            raise RuntimeError(f"{self._link.label} was opened for a rollout that has ended")
        seconds = self._scope.shared.env.tool_timeout if by_model else None
        try:
            result = await self._link.call(
                ServerCall(name, arguments, by_model, seconds and time.monotonic() + seconds)
            )
        except Failure as failure:
            self._scope.fail(failure)
            raise
        if error := result.failure:
            failure = Failure(error.cause, phase=error.phase, code=error.code, retryable=error.retryable)
            failure.add_note(f"In {self._link.label}:\n{error.traceback}")
            raise self._scope.fail(failure)
        if result.late:
            raise ServerToolError(f"{name} did not finish in {seconds:g} s.", TimeoutError.__name__)
        if by_model and result.raised == BadArguments.__name__:
            raise BadArguments(result.value)
        if result.failed:
            raise ServerToolError(result.value, result.raised, result.traceback)
        return ToolOutput(result.value, result.images) if result.images else result.value

    @overload
    def __getitem__(self, index: int) -> Tool: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Tool]: ...
    def __getitem__(self, index: int | slice) -> Tool | Sequence[Tool]:
        return self._tools[index]

    def __len__(self) -> int:
        return len(self._tools)


class ServedTools(Toolset):
    """What `ToolServer` and `MCPTools` have in common."""

    _has_rollout_state = True

    def __init__(self, env: Mapping[str, str] | None, timeout: float) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise SetupError(f"{type(self).__name__}: `timeout` is a number of seconds above 0, not {timeout!r}")
        self._env = text_mapping(env, f"{type(self).__name__}: `env`")
        self._timeout = timeout

    @abstractmethod
    def _link(self, scope: Scope) -> ServerLink: ...

    async def open(self, r: Handle) -> OpenTools:
        """The rollout's own view of the server, started on first use. It stays open while the rewards run."""
        return await r.scope.once(self, partial(self._open, r.scope))

    async def _open(self, scope: Scope) -> OpenTools:
        scope.check_live("tool server", self._has_rollout_state)
        try:
            with scope.doing(Phase.SETUP, "a tool server"):
                tools = OpenTools(self._link(scope), scope)
                await tools._start(start_seconds(self._timeout))
        except OSError as error:
            raise scope.fail(broken("a tool server", f"could not start: {error}")) from None
        except Failure as failure:
            scope.fail(failure)
            raise
        return tools


def text_mapping(mapping: Mapping[str, str] | None, what: str) -> dict[str, str]:
    values = dict(mapping or {})
    for name, value in values.items():
        if not isinstance(name, str) or not isinstance(value, str):  # The value may be a key, so it is not shown.
            raise SetupError(f"{what} takes text, but {name!r} has a value of type {type(value).__name__}")
    return values
