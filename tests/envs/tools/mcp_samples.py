"""Servers on the MCP SDK, for the tests. Run it for stdio, or with a listening socket's descriptor for HTTP."""

import asyncio
import os
import socket
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from mcp import MCPError, types
from mcp.server import MCPServer, Server
from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError


@asynccontextmanager
async def lifespan(_):
    yield
    if farewell := os.environ.get("FAREWELL"):
        Path(farewell).write_text(str(os.getpid()))


server = MCPServer("notes", lifespan=lifespan, log_level="CRITICAL")
notes = []


@server.tool()
def add(text: str) -> int:
    """Add a note."""
    notes.append(text)
    return len(notes)


@server.tool()
def facts() -> dict[str, object]:
    return {"pid": os.getpid(), "cwd": os.getcwd(), "env": dict(os.environ)}


@server.tool()
def refuse(how: str) -> str:
    raise {"tool": ToolError("not now"), "rpc": MCPError(4001, "no credit"), "bug": KeyError("oops")}[how]


@server.tool()
def picture() -> list[str | Image]:
    return ["a dot", Image(data=b".", format="png")]


@server.tool()
async def doze() -> None:
    await asyncio.Event().wait()


@server.tool()
def crash() -> None:
    os._exit(3)


def paged():
    """A low-level server that lists one tool a page."""

    async def list_tools(_, params):
        page = int((params and params.cursor) or 0)
        tool = types.Tool(name=f"t{page}", input_schema={"type": "object"})
        return types.ListToolsResult(tools=[tool], next_cursor=str(page + 1) if page < 2 else None)

    async def call_tool(_, params):
        if params.name == "t2":
            raise ValueError("a bug in the tool")
        return types.CallToolResult(content=[], structured_content={"called": params.name})

    return Server("paged", on_list_tools=list_tools, on_call_tool=call_tool)


def serve_http(descriptor):
    """Wants a key. While the file that OUTAGE names exists, it answers as a gateway with no server behind it."""
    import uvicorn
    from starlette.responses import Response

    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        if scope["type"] == "http" and Path(os.environ["OUTAGE"]).exists():
            return await Response(status_code=502)(scope, receive, send)
        if scope["type"] == "http" and (b"authorization", b"Bearer right") not in scope["headers"]:
            return await Response(status_code=401)(scope, receive, send)
        return await app(scope, receive, send)

    uvicorn.Server(uvicorn.Config(guarded, log_level="critical")).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    serve_http(int(sys.argv[1])) if sys.argv[1:] else server.run()
