"""A reply on its way to the agent, streamed through a bounded buffer or whole, and kept alive while it is silent."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from aiohttp import web

from ...protocol.codec import to_json
from ...system.tasks import run_all
from ..completion import Completion
from .api import Exchange, Rejected, json_response

BUFFER_CHUNKS = 16
KEEPALIVE_SECONDS = 3.0
PAD_AFTER_SECONDS = 50.0  # Late, because a padded reply can no longer have an error's status.

Emit = Callable[[str, str], Awaitable[None]]  # Takes a chunk's reasoning and text.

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
        exchange, ended = self._exchange, False
        while not ended:
            events = []
            for item in await self._take():
                if isinstance(item, Exception) and not (isinstance(item, Rejected) and self._response.prepared):
                    raise item
                if not self._response.prepared:
                    await self._response.prepare(self._request)
                    events.append(exchange.begin())
                if item is None:
                    events.append(b": keepalive\n\n" + exchange.keepalive())
                elif isinstance(item, tuple):
                    self.midway = True
                    events.append(exchange.delta(*item))
                else:
                    self.midway, ended = False, True
                    events.append(exchange.end(item) if isinstance(item, Completion) else exchange.abort(item))
            await self._response.write(b"".join(events))

    async def _take(self) -> list[tuple[str, str] | Completion | Exception | None]:
        """All that is in the buffer, for one write. None stands for a silence."""
        try:
            async with asyncio.timeout(KEEPALIVE_SECONDS):
                first = await self._buffer.get()
        except TimeoutError:
            return [None]
        return [first, *(self._buffer.get_nowait() for _ in range(self._buffer.qsize()))]
