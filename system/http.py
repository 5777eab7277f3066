"""An HTTP server for this machine alone."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from contextvars import Context
from pathlib import Path

from aiohttp import web

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class LoopbackServer:
    """Passes every request to one handler, and cancels the handler if its client disconnects."""

    def __init__(self, handler: Handler, max_body_bytes: int = 2**30, port: int = 0) -> None:
        self._wanted_port = port
        app = web.Application(client_max_size=max_body_bytes)
        app.router.add_route("*", "/{path:.*}", handler, expect_handler=_ignore_expect)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.5)
        self._port: int | None = None
        self._paths: set[Path] = set()
        self._starting = asyncio.Lock()
        self._cleanup = ExitStack()

    async def url(self) -> str:
        return f"http://127.0.0.1:{await self.port()}"

    async def port(self) -> int:
        """The port on 127.0.0.1. The first call starts listening."""
        async with self._starting:
            if self._port is None:
                listener = socket.create_server(("127.0.0.1", self._wanted_port))
                await self._serve(listener)
                self._port = int(listener.getsockname()[1])
            return self._port

    async def listen(self, path: Path) -> None:
        """Also listen on this Unix socket. Safe to repeat."""
        async with self._starting:
            if path not in self._paths:
                await self._serve(self._bind(path))
                self._paths.add(path)

    async def aclose(self) -> None:
        if self._runner.server is not None:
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
        path.chmod(0o666)  # A sandbox may run as another user. The handler must check a secret.
        return listener

    async def _serve(self, listener: socket.socket) -> None:
        if self._runner.server is None:
            await self._runner.setup()
        # Connections inherit the context that listens, which must not be the first rollout's.
        await asyncio.create_task(web.SockSite(self._runner, listener, backlog=4096).start(), context=Context())


async def _ignore_expect(request: web.Request) -> None:
    """aiohttp would answer `Expect: 100-continue`, and so invite a body before the handler has checked the sender."""
