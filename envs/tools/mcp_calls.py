"""Listing and calling the tools of a connected MCP client. Importing this loads the SDK."""

import pydantic_core
from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError, SessionNotFoundError

from .wire import Call, Listed, Result

MAX_PAGES = 1000
PROTOCOL_FAULTS = (types.PARSE_ERROR, types.INVALID_REQUEST, types.METHOD_NOT_FOUND)
# The SDK reports an HTTP error status in these words, with the code that a tool's own exception also has.
HTTP_FAULT = "Server returned an error response"


async def list_tools(client: Client) -> list[Listed]:
    listed, cursor = [], None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        listed += [Listed(tool.name, tool.description or "", tool.input_schema) for tool in page.tools]
        if not (cursor := page.next_cursor):
            return listed
    raise RuntimeError(f"its list of tools did not end within {MAX_PAGES} pages")


async def call_tool(client: Client, call: Call) -> Result:
    """A tool's own error is a result. Whatever this raises means that the server is broken."""
    try:
        # A lone surrogate or deep nesting would break the SDK's writer or the server's reader, and so the connection.
        pydantic_core.from_json(pydantic_core.to_json({"params": {"arguments": call.arguments}}))
    except ValueError as error:
        return Result(f"The arguments cannot be sent: {error}", failed=True)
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
        return Result("\n".join(map(_text, result.content)), failed=bool(result.is_error))
    if isinstance(value, dict) and list(value) == ["result"]:  # How the SDK's servers wrap what is not an object.
        value = value["result"]
    return Result(pydantic_core.to_json(value).decode() if call.by_model else value)


def _text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return str(block.uri)
    if isinstance(block, types.EmbeddedResource):
        resource = block.resource
        return resource.text if isinstance(resource, types.TextResourceContents) else f"[{resource.uri} is not text]"
    return f"[{block.mime_type} content is not shown]"
