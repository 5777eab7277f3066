"""Tools, and how the model's calls to them are answered."""

from __future__ import annotations

import asyncio
import inspect
from abc import ABC, abstractmethod
from bdb import BdbQuit
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ...protocol.codec import DecodeError, EncodeError, from_json, to_json
from ...protocol.errors import Failure
from ...protocol.trace import Message
from ...protocol.wording import clip, describe
from ..scope.faults import find_failure

if TYPE_CHECKING:
    from ..rollout import Rollout

MAX_PARALLEL_CALLS = 64  # Of one turn. Each may hold a thread, and the model picks how many there are.
MAX_RESULT = 16 * 2**20  # Characters.


class ToolError(Exception):
    """Its message goes to the model, without the exception's name."""


class Tool:
    """A tool with a hand-written JSON schema. `call` takes the model's arguments as a dict."""

    __slots__ = ("call", "description", "name", "parameters", "schema")

    def __init__(
        self, name: str, description: str, parameters: dict[str, Any], call: Callable[[dict[str, Any]], Awaitable[Any]]
    ) -> None:
        self.name = name
        self.description = description
        self.parameters = parameters
        self.call = call
        self.schema = {
            "type": "function",
            "function": {"name": name, "description": description, "parameters": parameters},
        }


class Toolset(ABC):
    """Tools that must be opened for each rollout, such as a server's."""

    @abstractmethod
    async def open(self, r: Rollout) -> Sequence[Tool]:
        """Called at most once for a rollout. Put the cleanup on `r.scope.stack`."""


ToolLike = Tool | Toolset | Callable[..., Any]


async def resolve_tools(offered: Iterable[ToolLike], r: Rollout) -> dict[str, Tool]:
    from .functions import function_tool

    tools: dict[str, Tool] = {}
    for item in offered:
        if isinstance(item, Toolset):
            found = await _open_once(item, r)
        else:
            found = [item if isinstance(item, Tool) else function_tool(item, r)]
        for tool in found:
            if tools.setdefault(tool.name, tool) is not tool:
                raise ValueError(f"two tools are named {tool.name!r}. Rename one.")
    return tools


async def _open_once(toolset: Toolset, r: Rollout) -> Sequence[Tool]:
    opened = r.scope.opened
    async with opened.setdefault((id(toolset), "lock"), asyncio.Lock()):
        if id(toolset) not in opened:
            opened[id(toolset)] = toolset, await toolset.open(r)  # Holding it keeps its id from being reused.
    return opened[id(toolset)][1]


async def answer_calls(tools: dict[str, Tool], calls: list[dict[str, Any]], r: Rollout) -> list[Message]:
    """One tool message for each call, in the calls' order. The calls run together."""
    if len(calls) == 1:
        return [await _answer(tools, calls[0], r)]
    answers: list[Message] = [{}] * len(calls)
    waiting = iter(enumerate(calls))

    async def work() -> None:
        for index, call in waiting:
            answers[index] = await _answer(tools, call, r)

    workers = [asyncio.create_task(work()) for _ in range(min(len(calls), MAX_PARALLEL_CALLS))]
    try:
        await asyncio.gather(*workers)
    except BaseException:
        await r.scope.worker.stop(set(workers))
        raise
    return answers


async def _answer(tools: dict[str, Tool], call: dict[str, Any], r: Rollout) -> Message:
    function = call.get("function") or {}
    name = function.get("name")
    if isinstance(name, str) and name in tools:
        content, _ = await run_tool(tools[name], function.get("arguments"), r)
    else:
        content = f"Error: there is no tool named {name!r:.200}. The tools are: {', '.join(tools)}."
    return {"role": "tool", "tool_call_id": call.get("id"), "content": content}


async def run_tool(tool: Tool, arguments: Any, r: Rollout) -> tuple[str, bool]:
    """The text for the model, and whether it tells of an error. A fault that is not the model's doing raises."""
    seconds = r.scope.worker.env.tool_timeout
    timeout = asyncio.timeout(seconds)
    try:
        async with timeout:
            result = await tool.call(_parse_arguments(arguments))
            while inspect.isawaitable(result):  # As from `return box.run(...)`, or a plain decorator.
                result = await result
    except ToolError as error:
        return f"Error: {error}", True
    except (SystemExit, KeyboardInterrupt, BdbQuit) as error:
        raise _fail(r, f"tool {tool.name} raised {describe(error)}") from error
    except Exception as error:
        if failure := find_failure(error):
            r.scope.failure = r.scope.failure or failure
            raise
        if isinstance(error, AttributeError) and inspect.iscoroutine(error.obj):
            error.obj.close()
            raise _fail(r, f"tool {tool.name} raised {describe(error)}. Is an `await` missing?") from error
        if timeout.expired():
            return f"Error: {tool.name} did not finish in {seconds:g} s.", True
        return f"Error: {describe(error)}", True
    return clip(as_text(result), MAX_RESULT), False


def _fail(r: Rollout, cause: str) -> Failure:
    failure = Failure(cause, phase="rollout", code="exception")
    r.scope.failure = r.scope.failure or failure
    return failure


def _parse_arguments(arguments: Any) -> dict[str, Any]:
    if isinstance(arguments, str):
        try:
            arguments = from_json(arguments) if arguments.strip() else None
        except DecodeError as error:
            raise ToolError(f"the arguments are not valid JSON: {error}") from None
    if arguments is not None and not isinstance(arguments, dict):
        raise ToolError("the arguments must be a JSON object.")
    return arguments or {}


def as_text(result: Any) -> str:
    if isinstance(result, str):
        return result
    if result is None:
        return ""
    if isinstance(result, bytes):
        return result.decode(errors="replace")
    try:
        return str(result) if isinstance(result, float) else to_json(result).decode()  # JSON has no infinity.
    except EncodeError:
        try:
            return str(result)
        except ValueError as error:  # An integer with more digits than Python will print.
            return f"Error: {describe(error)}"
