"""Offers a rollout's tools to its agent, as an MCP server behind the proxy."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from aiohttp import web

from ...protocol.errors import Failure
from ...protocol.redaction import conceal
from ...system.http import Handler
from ..scope.faults import find_failure
from ..scope.scope import Handle
from ..tools.mcp import load_sdk
from ..tools.output import unusable_image
from ..tools.tool import Tool, ToolLike, resolve_tools, run_tool

if TYPE_CHECKING:
    from mcp.server import Server
    from mcp.types import ImageContent

MAX_REQUEST_BYTES = 16 * 2**20


@asynccontextmanager
async def offer_tools(r: Handle, offered: Iterable[ToolLike], stop_agent: Callable[[], None]) -> AsyncIterator[Handler]:
    """Gives the handler for the agent's MCP requests. If a tool or its server fails, the block ends with that Failure.

    After `r.stop()`, `stop_agent` is called as soon as no tool is running.
    """
    await asyncio.to_thread(load_sdk, "Offering tools to an agent")  # The first import takes a second.
    tools = await resolve_tools(offered, r)
    failures: list[Failure] = []
    interrupt = asyncio.timeout(None)
    running = True

    def fail(failure: Failure) -> None:
        if running and not failures:
            failures.append(failure)
            interrupt.reschedule(0)

    try:
        async with interrupt:
            yield partial(_handle, _server(tools, r, fail, stop_agent))
    except TimeoutError:
        if not interrupt.expired():
            raise
    finally:
        running = False
    if failures:
        raise failures[0]


def _server(
    tools: dict[str, Tool], r: Handle, fail: Callable[[Failure], None], stop_agent: Callable[[], None]
) -> Server[Any]:
    from mcp import MCPError, types
    from mcp.server import Server

    scope, running = r.scope, 0

    async def list_tools(_context: object, _params: object) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=[
                types.Tool(name=t.name, description=t.description, input_schema={"type": "object"} | t.parameters)
                for t in tools.values()
            ]
        )

    async def call_tool(_context: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        nonlocal running
        if r.stop_called:  # What the agent did next could change what the rewards read.
            raise MCPError(types.INTERNAL_ERROR, "The rollout has ended.")
        scope.make_current()  # Tasks that a tool starts then end with its rollout.
        running += 1
        try:
            output = await run_tool(tools, params.name, params.arguments, scope)
            images = [_image_content(url) for url in output.images]
        except Exception as error:
            if failure := find_failure(error):
                fail(failure)
            raise MCPError(types.INTERNAL_ERROR, "The rollout has failed.") from None
        finally:
            running -= 1
            if r.stop_called and not running:
                stop_agent()
        text = re.sub("[\ud800-\udfff]", "\ufffd", conceal(output.text))  # The SDK cannot write a lone surrogate.
        return types.CallToolResult(content=[types.TextContent(text=text), *images], is_error=output.is_error)

    return Server("rolloutd", on_list_tools=list_tools, on_call_tool=call_tool)


def _image_content(url: str) -> ImageContent:
    from mcp.types import ImageContent

    if not (inline := re.match(r"data:([^;,]+)[^,]*;base64,", url)):
        raise unusable_image("an agent cannot be given an image's URL over MCP. Return its bytes.")
    return ImageContent(data=url[inline.end() :], mime_type=inline[1])


async def _handle(server: Server[Any], request: web.BaseRequest) -> web.StreamResponse:
    """The SDK speaks ASGI. Stateless JSON makes each exchange one body in and one out, within the request's task."""
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

    if request.method != "POST":  # There is no session to stream from, or to delete.
        return web.Response(status=405, headers={"Allow": "POST"})
    response, body = web.Response(), bytearray()
    ended = False

    async def receive() -> dict[str, Any]:
        nonlocal ended
        if ended:  # The SDK now listens for a disconnect, which comes as a cancellation instead.
            await asyncio.Future()
        chunk = await request.content.readany()
        ended = not chunk
        return {"type": "http.request", "body": chunk, "more_body": not ended}

    async def send(message: Any) -> None:
        if message["type"] == "http.response.start":
            response.set_status(message["status"])
            response.headers.extend((name.decode(), value.decode()) for name, value in message["headers"])
        else:
            body.extend(message.get("body", b""))

    headers = [(name.lower(), value) for name, value in request.raw_headers]
    scope = {"type": "http", "method": "POST", "path": "/mcp", "query_string": b"", "headers": headers}
    manager = StreamableHTTPSessionManager(
        server, json_response=True, stateless=True, max_request_body_size=MAX_REQUEST_BYTES
    )
    async with manager.run():
        await manager.handle_request(scope, receive, send)
    response.body = bytes(body)
    return response
