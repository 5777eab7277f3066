"""A streamed reply: from the engine, through a bounded buffer, to the agent."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from aiohttp import web

from ...system.tasks import run_all
from ..completion import Completion
from .api import Exchange, Rejected

BUFFER_CHUNKS = 16
KEEPALIVE_SECONDS = 3.0

Emit = Callable[[str, str], Awaitable[None]]  # Takes a chunk's reasoning and text.

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class AgentStream:
    def __init__(self, request: web.Request, exchange: Exchange) -> None:
        self._request = request
        self._exchange = exchange
        self._response = web.StreamResponse(headers=_HEADERS)
        self._buffer: asyncio.Queue[tuple[str, str] | Completion | Exception] = asyncio.Queue(BUFFER_CHUNKS)
        self.midway = False  # The agent has some of the reply, and no word of how it ended.

    async def relay(self, source: Callable[[Emit], Coroutine[Any, Any, Completion]]) -> web.StreamResponse:
        """Raises Rejected if the call fails while an HTTP status can still say so."""
        await run_all(self._fill(source), self._drain())  # If the agent has gone, this closes the engine's call.
        return self._response

    async def _fill(self, source: Callable[[Emit], Coroutine[Any, Any, Completion]]) -> None:
        try:
            last = await source(lambda reasoning, text: self._buffer.put((reasoning, text)))
        except Exception as error:
            last = error
        await self._buffer.put(last)

    async def _drain(self) -> None:
        exchange = self._exchange
        while True:
            item = await self._next()
            if isinstance(item, Exception) and not (isinstance(item, Rejected) and self._response.prepared):
                raise item
            if not self._response.prepared:
                await self._response.prepare(self._request)
                await self._response.write(exchange.begin())
            if item is None:
                await self._response.write(b": keepalive\n\n")
            elif isinstance(item, tuple):
                self.midway = True
                await self._response.write(exchange.delta(*item))
            else:
                self.midway = False
                ending = exchange.end(item) if isinstance(item, Completion) else exchange.abort(item)
                return await self._response.write(ending)

    async def _next(self) -> tuple[str, str] | Completion | Exception | None:
        try:
            async with asyncio.timeout(KEEPALIVE_SECONDS):
                return await self._buffer.get()
        except TimeoutError:
            return None
