"""One rollout's use of a server's tools, whether it is a fork or an MCP connection."""

from __future__ import annotations

import asyncio
import contextvars
import math
import time
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from ...protocol.errors import BadRequest, Failure, SetupError
from .tool import Tool, ToolError, Toolset
from .wire import Call, Listed, Result

if TYPE_CHECKING:
    from ..rollout import Rollout

T = TypeVar("T")

MIN_START_SECONDS = 120.0


def start_seconds(timeout: float) -> float:
    """A short limit for calls must not rule out a slow load."""
    return max(MIN_START_SECONDS, timeout)


def broken(label: str, what: str, *, retryable: bool = True) -> Failure:
    return Failure(f"{label} {what}", phase="tool", code="tool_server", retryable=retryable)


def timed_out(label: str, to_do: str, seconds: float) -> Failure:
    return broken(label, f"did not {to_do} in {seconds:g} s. If it needs longer, raise its `timeout`.")


def fail(r: Rollout, failure: Failure) -> None:
    """Fails the rollout, even if the environment catches the exception."""
    r.scope.failure = r.scope.failure or failure


def _check_live(r: Rollout) -> None:
    """A new copy of the server would answer as if the model had done nothing."""
    scope = r.scope
    if scope.rescoring:
        raise BadRequest(
            "a reward needs the rollout's live tool server, which saved traces do not have. "
            "Run the eval again, or have the rollout save what the reward needs in `r.info`."
        )
    if scope.phase == "done" or r.trace.timings.total:  # Group rewards run after the total is taken.
        raise RuntimeError("this rollout's tool servers have ended. Save what a group reward needs in `r.info`.")


class Link(Protocol):
    """A way to a server. Only a tool's own error is a result; any other fault is raised as a Failure."""

    label: str
    tools: list[Listed]

    @property
    def folder(self) -> Path | None: ...
    async def start(self) -> None: ...
    async def call(self, call: Call) -> Result: ...
    async def aclose(self) -> None: ...


class OpenTools(Sequence[Tool]):
    """A server's tools, open for one rollout and its rewards."""

    def __init__(self, link: Link, r: Rollout) -> None:
        self._link = link
        self._r = r
        self._servers = r.scope.worker.shared(Servers, Servers)
        self._tools = [Tool(t.name, t.description, t.parameters, partial(self._send, t.name, True)) for t in link.tools]

    @property
    def folder(self) -> Path:
        """A tool server's working folder for this rollout."""
        if self._link.folder is None:
            raise AttributeError(f"{self._link.label} has no folder; only a ToolServer does")
        return self._link.folder

    async def call(self, name: str, /, **arguments: Any) -> Any:
        """Call a tool as the environment, unseen by the model. Gives its value, or raises ToolError."""
        return await self._send(name, False, arguments)

    async def _send(self, name: str, by_model: bool, arguments: dict[str, Any]) -> Any:
        if self._link not in self._servers.links:
            raise RuntimeError(f"{self._link.label} was opened for a rollout that has ended")
        seconds = self._r.scope.worker.env.tool_timeout if by_model else None
        try:
            result = await self._link.call(Call(name, arguments, by_model, seconds and time.monotonic() + seconds))
        except Failure as failure:
            fail(self._r, failure)
            raise
        if result.late:
            raise ToolError(f"{name} did not finish in {seconds:g} s.")
        if result.failed:
            raise ToolError(result.value)
        return result.value

    @overload
    def __getitem__(self, index: int) -> Tool: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Tool]: ...
    def __getitem__(self, index: int | slice) -> Tool | Sequence[Tool]:
        return self._tools[index]

    def __len__(self) -> int:
        return len(self._tools)


class Service(Protocol):
    @property
    def usable(self) -> bool: ...
    async def aclose(self) -> None: ...


class Servers:
    """What a worker keeps for its rollouts: shared processes and connections, and the teardowns under way."""

    def __init__(self) -> None:
        self._shared: dict[object, Any] = {}
        self.links: set[Link] = set()
        self._closing: set[asyncio.Task[None]] = set()

    def shared(self, key: object, make: Callable[[], T]) -> T:
        """The `Service` for `key`, made again if the last one broke."""
        old: Service | None = self._shared.get(key)
        if old is None or not old.usable:
            self._shared[key] = contextvars.Context().run(make)  # What it starts is no rollout's.
            if old is not None:
                self._in_background(old.aclose())
        return self._shared[key]

    def _in_background(self, teardown: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(teardown)
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
        return task

    async def close(self, link: Link) -> None:
        """A cancellation ends only the caller's wait."""
        if link in self.links:
            self.links.remove(link)
            await asyncio.shield(self._in_background(link.aclose()))

    async def aclose(self) -> None:
        while self.links:  # Of cancelled rollouts that have not yet unwound.
            self._in_background(self.links.pop().aclose())
        while self._shared:
            self._in_background(self._shared.popitem()[1].aclose())
        await asyncio.gather(*self._closing)


class ServedTools(Toolset):
    """What `ToolServer` and `MCPTools` have in common."""

    _has_rollout_state = True

    def __init__(self, env: Mapping[str, str] | None, timeout: float) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise SetupError(f"{type(self).__name__}: `timeout` is a number of seconds above 0, not {timeout!r}")
        self._env = text_mapping(env, f"{type(self).__name__}: `env`")
        self._timeout = timeout

    @abstractmethod
    def _link(self, servers: Servers, r: Rollout) -> Link: ...

    async def open(self, r: Rollout) -> OpenTools:
        """The rollout's own view of the server, started on first use. It stays open while the rewards run."""
        scope = r.scope
        async with scope.opened.setdefault((self, "lock"), asyncio.Lock()):
            if self._has_rollout_state or scope.phase == "done":
                _check_live(r)
            if self not in scope.opened:
                scope.job.phase = "tool"
                try:
                    scope.opened[self] = OpenTools(await self._start(r), r)
                except Failure as failure:
                    fail(r, failure)
                    raise
                finally:
                    scope.job.phase = scope.phase
        return scope.opened[self]

    async def _start(self, r: Rollout) -> Link:
        servers = r.scope.worker.shared(Servers, Servers)
        try:
            link = self._link(servers, r)
            servers.links.add(link)
            r.scope.stack.push_async_callback(servers.close, link)  # First, because a cancel can land mid-start.
            seconds = start_seconds(self._timeout)
            try:
                await asyncio.wait_for(link.start(), seconds)
            except TimeoutError:
                raise timed_out(link.label, "start", seconds) from None
        except OSError as error:
            raise broken("a tool server", f"could not start: {error}") from None
        return link


def text_mapping(mapping: Mapping[str, str] | None, what: str) -> dict[str, str]:
    values = dict(mapping or {})
    for name, value in values.items():
        if not isinstance(name, str) or not isinstance(value, str):  # The value may be a key, so it is not shown.
            raise SetupError(f"{what} takes text, but {name!r} has a value of type {type(value).__name__}")
    return values
