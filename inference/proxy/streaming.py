"""A reply on its way to the agent, streamed or whole, and kept alive while it is silent."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from aiohttp import web

from ...protocol.codec import to_json
from ..chat import Emit
from ..completion import Completion
from .api import Exchange, Rejected, json_response

KEEPALIVE_SECONDS = 3.0
PAD_AFTER_SECONDS = 50.0  # Late, because a padded reply can no longer have an error's status.

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def whole_reply(request: web.Request, exchange: Exchange, answer: Awaitable[Completion]) -> web.StreamResponse:
    """An unstreamed reply. A slow one opens with spaces, which JSON allows, so that the agent does not ask again."""
    padded = web.StreamResponse(headers=_HEADERS | {"Content-Type": "application/json"})

    async def pad() -> None:
        await asyncio.sleep(PAD_AFTER_SECONDS)
        with suppress(ConnectionError):  # The request's own task is cancelled then.
            await padded.prepare(request)
            while True:
                await padded.write(b" ")
                await asyncio.sleep(KEEPALIVE_SECONDS)

    padding = asyncio.create_task(pad())
    try:
        body = exchange.whole(await answer)
    except Rejected:
        if not padded.prepared:
            raise
        if request.transport:
            request.transport.close()  # Clients take a cut body for a fault, and ask again.
        return padded
    finally:
        padding.cancel()
    if not padded.prepared:
        return json_response(body)
    await padded.write(to_json(body))
    return padded


class AgentStream:
    """A streamed reply. A write waits while the connection's buffer is full, so a slow agent slows the engine."""

    def __init__(self, request: web.Request, exchange: Exchange) -> None:
        self._request = request
        self._exchange = exchange
        self._response = web.StreamResponse(headers=_HEADERS)
        self._silent_since = time.monotonic()
        self.midway = False  # The agent has some of the reply, and no word of how it ended.

    async def relay(self, source: Callable[[Emit], Awaitable[Completion]]) -> web.StreamResponse:
        """Raises Rejected if the call fails while an HTTP status can still say so."""
        exchange, keepalives = self._exchange, asyncio.create_task(self._keep_alive())
        try:
            ending = partial(exchange.end, await source(self._emit))
        except Rejected as error:
            if not self._response.prepared:
                raise
            ending = partial(exchange.abort, error)
        finally:
            keepalives.cancel()
        self.midway = False
        with suppress(ConnectionError):
            await self._response.write_eof(await self._opening() + ending())
        return self._response

    async def _emit(self, reasoning: str, text: str) -> None:
        self.midway, self._silent_since = True, time.monotonic()
        # If the agent has gone, the request's task is cancelled. This error would pass for a fault of the engine.
        with suppress(ConnectionError):
            await self._response.write(await self._opening() + self._exchange.delta(reasoning, text))

    async def _keep_alive(self) -> None:
        with suppress(ConnectionError):
            while transport := self._request.transport:
                if (wait := self._silent_since + KEEPALIVE_SECONDS - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                    continue
                self._silent_since = time.monotonic()
                # Never wait behind a full buffer: in aiohttp, a cancel of that wait also cancels the next write.
                if not transport.get_write_buffer_size():
                    await self._response.write(await self._opening() + b": keepalive\n\n" + self._exchange.keepalive())

    async def _opening(self) -> bytes:
        """Send the headers and give the stream's first events, unless that has been done."""
        if self._response.prepared:
            return b""
        await self._response.prepare(self._request)
        return self._exchange.begin()
