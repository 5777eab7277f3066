"""The HTTP server: one for a worker, shared by its rollouts."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator
from contextvars import Context
from pathlib import Path

import structlog
from aiohttp import HttpVersion11, web

from ...protocol.codec import to_json
from .anthropic import anthropic_error
from .api import Rejected, openai_error
from .link import Link, ModelFault
from .routes import is_model_call, route

log = structlog.get_logger()


class Proxy:
    def __init__(self, max_body_bytes: int) -> None:
        self._max_body_bytes = max_body_bytes
        self._links: dict[str, Link] = {}
        self._runner: web.AppRunner | None = None
        self._port: int | None = None
        self._paths: set[Path] = set()
        self._starting = asyncio.Lock()
        self._cleanup = contextlib.ExitStack()

    async def port(self) -> int:
        """Listen on loopback, if not yet."""
        async with self._starting:
            if self._port is None:
                listener = socket.create_server(("127.0.0.1", 0))
                await self._serve(listener)
                self._port = int(listener.getsockname()[1])
            return self._port

    async def listen(self, path: Path) -> None:
        """Listen on a Unix socket, if not yet."""
        async with self._starting:
            if path not in self._paths:
                await self._serve(self._bind(path))
                self._paths.add(path)

    @contextlib.asynccontextmanager
    async def admit(self, link: Link) -> AsyncIterator[None]:
        """Honour the link's secret inside this block. Leaving it ends the calls in flight."""
        self._links[link.secret] = link
        try:
            yield
        finally:
            del self._links[link.secret]
            await link.hang_up()

    async def aclose(self) -> None:
        if self._runner is not None:
            await self._runner.cleanup()
        self._cleanup.close()

    def _bind(self, path: Path) -> socket.socket:
        # An address holds 107 bytes, which a deep state folder outgrows. The loop looks the address up again when
        # it closes the socket, so the descriptor stays open.
        folder = os.open(path.parent, os.O_PATH)
        self._cleanup.callback(os.close, folder)
        listener = socket.socket(socket.AF_UNIX)
        path.unlink(missing_ok=True)  # From a start that was cancelled.
        listener.bind(f"/proc/self/fd/{folder}/{path.name}")
        self._cleanup.callback(path.unlink, missing_ok=True)
        path.chmod(0o666)  # A sandbox may run as another user. The secret is the guard.
        return listener

    async def _serve(self, listener: socket.socket) -> None:
        if self._runner is None:
            app = web.Application(client_max_size=self._max_body_bytes)
            app.router.add_route("*", "/{path:.*}", self._handle, expect_handler=_not_yet)
            # With handler_cancellation, a disconnect cancels the handler, and so the engine's call.
            runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.5)
            await runner.setup()
            self._runner = runner
        # Connections inherit the context that listens, which must not be the first rollout's.
        await asyncio.create_task(web.SockSite(self._runner, listener, backlog=1024).start(), context=Context())

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        bearer = request.headers.get("Authorization", "").rpartition(" ")[2]
        link = self._links.get(bearer) or self._links.get(request.headers.get("X-Api-Key", ""))
        if link is None or link.revoked:
            problem = "the key is not that of a running rollout. Send $OPENAI_API_KEY or $ANTHROPIC_API_KEY."
            return _error_response(request, Rejected(problem, 401))
        try:
            with link.request():
                if (request.content_length or 0) > self._max_body_bytes:
                    raise self._too_large()
                if request.headers.get("Expect", "").lower() == "100-continue" and request.version == HttpVersion11:
                    await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                    request.writer.output_size = 0  # Or aiohttp takes the response for begun.
                return await route(request, link)
        except web.HTTPRequestEntityTooLarge:
            error = self._too_large()
        except web.RequestPayloadError:
            error = Rejected("the body does not match its Content-Encoding or Transfer-Encoding")
        except Rejected as rejected:
            error = rejected
        except ConnectionError:
            return web.Response(status=499)  # The agent has gone, and no one reads this.
        except web.HTTPException:
            raise
        except Exception as fault:
            log.exception("proxy_fault", path=request.path)
            link.break_down(fault)
            raise web.HTTPInternalServerError from None
        link.last_rejection = f"{request.method} {request.path[:100]} got {error.status}: {error}"
        if is_model_call(request) and error.status != 429 and not isinstance(error, ModelFault):
            link.reject_call()
        return _error_response(request, error)

    def _too_large(self) -> Rejected:
        limit = f"{self._max_body_bytes} bytes. Send less, or raise max_agent_body_bytes under [model]."
        return Rejected(f"the body is larger than {limit}", 413)


async def _not_yet(request: web.Request) -> None:
    """aiohttp would invite the body before the secret is checked."""


def _error_response(request: web.Request, error: Rejected) -> web.Response:
    anthropic = "/messages" in request.path or "Anthropic-Version" in request.headers
    body = anthropic_error(error) if anthropic else openai_error(error)
    response = web.Response(status=error.status, body=to_json(body), content_type="application/json")
    if not request.content.is_eof():
        response.force_close()
    return response
