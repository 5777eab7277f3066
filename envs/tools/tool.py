"""Tools, and how the model's calls to them are answered."""

import asyncio
import inspect
from abc import ABC, abstractmethod
from bdb import BdbQuit
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from ...protocol.codec import DecodeError, from_json
from ...protocol.trace import Message, Phase
from ...protocol.wording import clip, describe
from ..scope.faults import find_failure
from ..scope.scope import Handle, Scope
from .functions import BadArguments, ToolError, signature_of
from .health import ToolHealth
from .output import MAX_RESULT, ToolOutput, quick_output, read_output

MAX_PARALLEL_CALLS = 64  # Of one turn. Each may hold a thread, and the model picks how many there are.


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
    async def open(self, r: Handle) -> Sequence[Tool]:
        """The rollout's own tools, the same at each call. `Scope.once` and `Scope.on_teardown` do the keeping."""


ToolLike = Tool | Toolset | Callable[..., Any]


async def resolve_tools(offered: Iterable[ToolLike], r: Handle) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for item in offered:
        if isinstance(item, Toolset):
            found = await item.open(r)
        else:
            found = [item if isinstance(item, Tool) else function_tool(item, r)]
        for tool in found:
            if tools.setdefault(tool.name, tool) is not tool:
                raise ValueError(f"two tools are named {tool.name!r}. Rename one.")
    return tools


def function_tool(function: Callable[..., Any], r: Handle) -> Tool:
    signature = signature_of(function)

    async def call(arguments: dict[str, Any]) -> Any:
        values = signature.bind(arguments)
        for name, kind in signature.supplied.items():
            values[name] = r if issubclass(kind, Handle) else r.scope.box
        if signature.is_async:
            return await function(**values)
        return await r.scope.shared.threads.run(lambda: function(**values), f"tool {signature.name}", r.scope)

    return Tool(signature.name, signature.description, signature.parameters, call)


async def answer_calls(tools: dict[str, Tool], calls: list[dict[str, Any]], scope: Scope) -> list[Message]:
    """One tool message for each call, in the calls' order. The calls run together.

    A tool message holds only text, so a user's message with the images follows, if there are any.
    """
    outputs = [ToolOutput("")] * len(calls)
    waiting = iter(enumerate(calls))

    async def work() -> None:
        for index, call in waiting:
            function = call.get("function") or {}
            outputs[index] = await run_tool(tools, function.get("name"), function.get("arguments"), scope)

    if len(calls) == 1:
        await work()
        return _as_messages(calls, outputs)
    workers = [asyncio.create_task(work()) for _ in range(min(len(calls), MAX_PARALLEL_CALLS))]
    for worker in workers:
        scope.own_task(worker)
    try:
        await asyncio.gather(*workers)
    except BaseException:
        await scope.shared.stop(workers)
        raise
    return _as_messages(calls, outputs)


def _as_messages(calls: list[dict[str, Any]], outputs: list[ToolOutput]) -> list[Message]:
    messages: list[Message] = []
    images = []
    for call, output in zip(calls, outputs, strict=True):
        messages.append({"role": "tool", "tool_call_id": call.get("id"), "content": output.text})
        for url in output.images:
            images.append({"type": "image_url", "image_url": {"url": url}})
    if images:
        messages.append({"role": "user", "content": images})
    return messages


async def run_tool(tools: dict[str, Tool], name: Any, arguments: Any, scope: Scope) -> ToolOutput:
    """What the model gets for one call. A fault that is not the model's doing raises."""
    if not (isinstance(name, str) and name in tools):
        return _error(f"there is no tool named {name!r:.200}. The tools are: {', '.join(tools)}.")
    health = scope.shared.service(ToolHealth, ToolHealth)
    seconds = scope.seconds_for(scope.shared.env.tool_timeout)
    timeout = scope.session.clock.timeout(seconds)
    try:
        with scope.doing(Phase.TOOL, name, arguments):
            async with timeout:
                result = await tools[name].call(_parse_arguments(arguments))
                while inspect.isawaitable(result):  # As from `return box.run(...)`, or a plain decorator.
                    result = await result
            output = quick_output(result) or await scope.shared.threads.run(lambda: read_output(result), name, scope)
    except BadArguments as error:
        return _error(str(error))
    except (SystemExit, KeyboardInterrupt, BdbQuit) as error:
        raise scope.fail(scope.bug(f"tool {name} raised {describe(error)}")) from error
    except Exception as error:
        if failure := find_failure(error):
            failure.phase = failure.phase or (Phase.TOOL if scope.stage is Phase.ROLLOUT else scope.stage)
            scope.fail(failure)
            raise
        if isinstance(error, AttributeError) and inspect.iscoroutine(error.obj):
            error.obj.close()
            raise scope.fail(scope.bug(f"tool {name} raised {describe(error)}. Is an `await` missing?")) from error
        if not timeout.expired() or seconds == scope.shared.env.tool_timeout:  # `max_seconds` is no fault of the tool.
            health.raised(name, error, scope.trace)
        if timeout.expired():
            return _error(f"{name} did not finish in {seconds:g} s.")
        return _error(str(error) if isinstance(error, ToolError) else describe(error))
    health.returned(name)
    return output


def _error(text: str) -> ToolOutput:
    return ToolOutput(clip(f"Error: {text}", MAX_RESULT), is_error=True)


def _parse_arguments(arguments: Any) -> dict[str, Any]:
    if isinstance(arguments, str):
        try:
            arguments = from_json(arguments) if arguments.strip() else None
        except DecodeError as error:
            raise BadArguments(f"the arguments are not valid JSON: {error}") from None
    if arguments is not None and not isinstance(arguments, dict):
        raise BadArguments("the arguments must be a JSON object.")
    return arguments or {}
