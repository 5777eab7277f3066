"""A streamed call to a chat endpoint."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import aiohttp

from ..protocol.codec import DecodeError, from_json
from .chunks import Assembler, Chunk, chunks_of
from .completion import Completion, read_completion
from .faults import ModelFailure, inline_fault, is_error, unreadable_reply
from .transport import NETWORK_FAULTS, Link, encode


class Upstream:
    """Retries end with the first chunk: after it, the reader has seen text that a second answer would not continue."""

    def __init__(self, link: Link, body: dict[str, Any]) -> None:
        self.assembler = Assembler()
        self.started = False
        self._link = link
        self._body = body

    async def chunks(self) -> AsyncGenerator[Chunk]:
        """Ends only if the answer is whole. Closing it closes the connection."""
        data = encode({**self._body, "stream": True, "stream_options": {"include_usage": True}})

        async def start() -> tuple[Chunk, AsyncGenerator[Chunk]]:
            self.assembler = Assembler()
            rest = self._attempt(data)
            return await anext(rest), rest

        first, rest = await self._link.retrying(start)
        async with aclosing(rest):
            self.started = True
            yield first
            try:
                async for chunk in rest:
                    yield chunk
            except (ModelFailure, *NETWORK_FAULTS) as error:
                if self.assembler.finish_reason:  # Only the usage is lost.
                    return
                fault = error if isinstance(error, ModelFailure) else self._link.network_fault(error)
                raise ModelFailure(f"a stream was cut midway: {fault}", "model_stream_cut", retryable=True) from None

    def completion(self) -> Completion:
        """The answer so far."""
        completion = self.assembler.completion()
        if isinstance(text := completion.message["content"], str):  # A key may have been split between chunks.
            whole = self._link.endpoint.redact_reply(text.encode(errors="surrogatepass"))
            completion.message["content"] = whole.decode(errors="surrogatepass")
        return completion

    async def _attempt(self, data: bytes) -> AsyncGenerator[Chunk]:
        link = self._link
        response = await link.open(link.endpoint.chat_url, data)
        try:
            async with aclosing(self._read(response)) as chunks:
                async for chunk in chunks:
                    yield chunk
        finally:
            response.release()  # This closes the connection unless the body has ended.

    async def _read(self, response: aiohttp.ClientResponse) -> AsyncGenerator[Chunk]:
        link = self._link
        if response.content_type != "text/event-stream":  # The endpoint does not stream.
            for chunk in chunks_of(await link.read(response, read_completion), self._body["model"]):
                self.assembler.add(chunk)
                yield chunk
            return
        async with aclosing(link.events(response)) as events:
            async for event in events:
                if event == b"[DONE]":
                    break
                if event:
                    yield self._take(event)
        # [DONE] proves nothing: engines also send it after giving up.
        if self.assembler.finish_reason is None:
            cause = f"{link.endpoint} ended its stream with no finish reason"
            raise ModelFailure(cause, "model_stream_cut", retryable=True)

    def _take(self, event: bytes) -> Chunk:
        try:
            chunk = from_json(event)
            if is_error(chunk):
                raise inline_fault(self._link.endpoint, chunk)
            self.assembler.add(chunk)
        except DecodeError as error:
            raise unreadable_reply(self._link.endpoint, event, error) from None
        return chunk
