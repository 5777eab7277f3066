"""A connection to an MCP server, over stdio or HTTP. Importing this loads the SDK."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import anyio
import httpx2
import pydantic_core
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError, SessionNotFoundError
from mcp.types.version import LATEST_MODERN_VERSION

from ...protocol.errors import Failure
from ...protocol.wording import describe, leaves
from ...system.streams import child_stderr
from .output import IMAGE_MARK, data_url
from .served import MAX_MESSAGE_BYTES, Listed, Result, ServerCall, broken, start_seconds, timed_out, unsendable

MAX_PAGES = 1000
PROTOCOL_FAULTS = (types.PARSE_ERROR, types.INVALID_REQUEST, types.METHOD_NOT_FOUND)
# The SDK reports an HTTP error status in these words, with the code that a tool's own exception also has.
HTTP_FAULT = "Server returned an error response"
# How to connect once the old handshake is refused. "auto" goes back to it if a server takes 10 s to start, which ends
# well only if the refusal names the server's versions.
MODE_AFTER = {types.UNSUPPORTED_PROTOCOL_VERSION: "auto", types.METHOD_NOT_FOUND: LATEST_MODERN_VERSION}
# The SDK gives a server a process group of its own, but kills it only if the server lingers. What a server leaves
# behind would pile up, and by holding the pipes open would hide a crash until the time-out.
KILL_GROUP_AFTER = 'trap : TERM; "$@"; kill -KILL 0'


@dataclass(frozen=True, slots=True)
class MCPAddress:
    label: str
    server: str | tuple[str, ...] = field(repr=False)
    env: tuple[tuple[str, str], ...] = field(repr=False)
    headers: tuple[tuple[str, str], ...] = field(repr=False)
    cwd: str | None
    timeout: float


@asynccontextmanager
async def _transport(
    address: MCPAddress, on_response: Callable[[httpx2.Response], Awaitable[None]]
) -> AsyncIterator[Any]:
    if isinstance(address.server, str):
        async with (
            # Calls have their own time limit, and a shared connection carries as many as there are rollouts.
            httpx2.AsyncClient(
                headers=dict(address.headers),
                timeout=httpx2.Timeout(None, connect=30),
                limits=httpx2.Limits(max_connections=None),
                event_hooks={"response": [on_response]},
            ) as http,
            streamable_http_client(
                address.server, http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams
    else:
        # The SDK adds only HOME, LOGNAME, PATH, SHELL, TERM and USER to `env`.
        args = ["-c", KILL_GROUP_AFTER, "mcp-server", *address.server]
        parameters = StdioServerParameters(command="/bin/sh", args=args, env=dict(address.env), cwd=address.cwd)
        with child_stderr() as stderr:
            async with stdio_client(parameters, errlog=stderr) as streams:
                yield streams


class MCPConnection:
    """A connected MCP client, held by a task of its own. The SDK's client must be entered and left by one task, and
    a rollout's cancellation would cut its shutdown short."""

    folder = None

    def __init__(self, address: MCPAddress) -> None:
        self.label = address.label
        self.tools: list[Listed] = []
        self.failure: Failure | None = None
        self._timeout = address.timeout
        self._client: Client | None = None
        self._status = ""  # Of the last HTTP response, if it was an error. The SDK leaves it out of its own.
        self._settled = asyncio.Event()
        self._closing = asyncio.Event()
        self._scope = anyio.CancelScope()
        self._holding = asyncio.create_task(self._hold(address))

    async def _hold(self, address: MCPAddress) -> None:
        try:
            self._scope.deadline = anyio.current_time() + start_seconds(self._timeout)
            with self._scope:
                mode = "auto"
                if not isinstance(address.server, str):
                    # The SDK's probe for the newest protocol makes older stdio servers log pages of errors, or crash.
                    try:
                        return await self._connect(address, "legacy")
                    except Exception as error:
                        code = getattr(next(leaves(error)), "code", None)
                        if self._client or code not in MODE_AFTER:
                            raise
                        mode = MODE_AFTER[code]
                await self._connect(address, mode)
        except Exception as error:
            self._fail("broke" if self._client else "could not be started or reached", error)
        finally:
            self.failure = self.failure or timed_out(self.label, "start", start_seconds(self._timeout))
            self._settled.set()

    async def _connect(self, address: MCPAddress, mode: str) -> None:
        transport = _transport(address, self._note_status)
        # A result that misses its tool's output schema is still the tool's answer.
        async with Client(transport, mode=mode, cache=None, validate_tool_results=False) as client:
            self.tools = await list_tools(client)
            self._client, self._scope.deadline = client, math.inf
            self._settled.set()
            await self._closing.wait()

    async def _note_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":  # A server may refuse the optional GET stream.
            self._status = f" (HTTP {response.status_code})" if response.is_error else ""

    def _fail(self, what: str, error: Exception) -> Failure:
        self.failure = broken(self.label, f"{what}: {describe(error)}{self._status}")
        return self.failure

    async def start(self) -> None:
        await self._settled.wait()
        if self._client is None and self.failure:
            raise self.failure

    async def call(self, call: ServerCall) -> Result:
        assert self._client is not None
        try:
            async with asyncio.timeout(self._timeout):
                return await call_tool(self._client, call)
        except TimeoutError:
            self.failure = timed_out(self.label, f"answer a call of {call.name}", self._timeout)
            raise self.failure from None
        except Exception as error:
            raise self._fail(f"broke in a call of {call.name}", error) from None

    async def aclose(self) -> None:
        self._closing.set()
        if self._client is None:
            self._scope.cancel()
        else:
            self._scope.deadline = anyio.current_time() + 10  # An HTTP server may never answer the goodbye.
        await asyncio.shield(self._holding)


class SharedConnection:
    """A worker's one connection to a server. After a fault, new rollouts get a new one, and those that still hold
    this one keep it to their end: one call's time-out must not fail them all."""

    def __init__(self, address: MCPAddress) -> None:
        self.connection = MCPConnection(address)
        self.links: set[SharedLink] = set()
        self.released = asyncio.Event()

    @property
    def usable(self) -> bool:
        return self.connection.failure is None

    async def aclose(self) -> None:
        while self.links:
            self.released.clear()
            await self.released.wait()
        await self.connection.aclose()


class SharedLink:
    """One rollout's hold on a shared connection."""

    folder = None

    def __init__(self, shared: SharedConnection) -> None:
        self.label = shared.connection.label
        self.tools: list[Listed] = []
        self._shared = shared
        shared.links.add(self)

    async def start(self) -> None:
        await self._shared.connection.start()
        self.tools = self._shared.connection.tools

    async def call(self, call: ServerCall) -> Result:
        return await self._shared.connection.call(call)

    async def aclose(self) -> None:
        self._shared.links.discard(self)
        self._shared.released.set()


async def list_tools(client: Client) -> list[Listed]:
    listed, cursor = [], None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        listed += [Listed(tool.name, tool.description or "", tool.input_schema) for tool in page.tools]
        if not (cursor := page.next_cursor):
            return listed
    raise RuntimeError(f"its list of tools did not end within {MAX_PAGES} pages")


async def call_tool(client: Client, call: ServerCall) -> Result:
    """A tool's own error is a result. Whatever this raises means that the server is broken."""
    try:
        # A lone surrogate or deep nesting would break the SDK's writer or the server's reader, and so the connection.
        pydantic_core.from_json(pydantic_core.to_json({"params": {"arguments": call.arguments}}))
    except ValueError as error:
        return unsendable(error)
    try:
        result = await client.call_tool(call.name, call.arguments)
    except (ConnectionClosedError, RequestTimeoutError, SessionNotFoundError):
        raise
    except MCPError as error:
        if error.code in PROTOCOL_FAULTS or error.message == HTTP_FAULT:
            raise
        return Result(error.message, failed=True)
    value = result.structured_content
    if value is None or result.is_error or (call.by_model and result.content):
        urls = [_image_url(block) if call.by_model and not result.is_error else None for block in result.content]
        text = "\n".join(IMAGE_MARK if url else _text(block) for block, url in zip(result.content, urls, strict=True))
        return Result(text, failed=bool(result.is_error), images=tuple(filter(None, urls)))
    if isinstance(value, dict) and list(value) == ["result"]:  # How the SDK's servers wrap what is not an object.
        value = value["result"]
    return Result(pydantic_core.to_json(value).decode() if call.by_model else value)


def _image_url(block: types.ContentBlock) -> str | None:
    if isinstance(block, types.ImageContent):
        return data_url(block.mime_type, block.data)
    if isinstance(block, types.EmbeddedResource) and isinstance(resource := block.resource, types.BlobResourceContents):
        kind = resource.mime_type or ""
        return data_url(kind, resource.blob) if kind.startswith("image/") else None
    return None


def _text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return str(block.uri)
    if isinstance(block, types.EmbeddedResource):
        resource = block.resource
        return resource.text if isinstance(resource, types.TextResourceContents) else f"[{resource.uri} is not text]"
    return f"[{block.mime_type} content is not shown]"
