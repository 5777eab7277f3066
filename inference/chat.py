"""One try at a call on the chat route, whole or streamed. A refused request is repaired and sent again at once."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from itertools import count
from typing import Any, TypeVar

import aiohttp

from ..protocol.codec import DecodeError, from_json
from ..protocol.redaction import reply_redacted
from .call import ModelCall
from .completion import Assembler, Chunk, Completion, chunks_of, read_completion
from .discovery import EngineInfo
from .faults import ModelFailure, inline_fault, is_error, unreadable_reply
from .overflow import ContextOverflow
from .repairs import MAX_REPAIRS, Body, length_limit, repaired, with_length_limit
from .transport import NETWORK_FAULTS, ModelLink, encode

T = TypeVar("T")


def chat_body(link: ModelLink, engine: EngineInfo, call: ModelCall) -> Body:
    body = link.salted(call.body(), call.sampling)
    body["model"] = engine.model
    if engine.window and (length_limit(body) or 0) > engine.window:
        # vLLM lowers a limit to the room that the prompt leaves. SGLang finds that room only when it has no limit.
        return with_length_limit(body, None if engine.is_sglang else engine.window)
    return body


async def send_chat(link: ModelLink, body: Body, parse: Callable[[bytes], T]) -> T:
    repairs = 0
    while True:
        try:
            return await link.fetch(link.endpoint.chat_url, body, parse)
        except (ContextOverflow, ModelFailure) as fault:
            body, repairs = _next_body(body, fault, repairs), repairs + 1


def _next_body(body: Body, fault: Exception, repairs: int) -> Body:
    if repairs >= MAX_REPAIRS or (other := repaired(body, fault)) is None:
        raise fault
    return other


class Upstream:
    """One try at a streamed call. The first chunk commits it."""

    def __init__(self, link: ModelLink, body: dict[str, Any]) -> None:
        self.assembler = Assembler()
        self._link = link
        self._body = body

    async def chunks(self) -> AsyncGenerator[Chunk]:
        """Ends only if the answer is whole. Closing it closes the connection."""
        for repairs in count():
            try:
                async with aclosing(self._send()) as chunks:
                    async for chunk in chunks:
                        yield chunk
                return
            except (ContextOverflow, ModelFailure) as fault:
                if self._link.committed:
                    raise
                self._body = _next_body(self._body, fault, repairs)

    async def _send(self) -> AsyncGenerator[Chunk]:
        link = self._link
        data = encode({**self._body, "stream": True, "stream_options": {"include_usage": True}})
        response = await link.open(link.endpoint.chat_url, data)
        try:
            async with aclosing(self._read(response)) as chunks:
                async for chunk in chunks:
                    link.committed = True
                    yield chunk
        except (ModelFailure, *NETWORK_FAULTS) as error:
            if not link.committed:
                raise
            if not self.assembler.finish_reason:  # Otherwise only the usage is lost.
                fault = error if isinstance(error, ModelFailure) else link.network_fault(error)
                raise ModelFailure(f"a stream was cut midway: {fault}", "model_stream_cut", retryable=True) from None
        finally:
            response.release()  # This closes the connection unless the body has ended.

    def completion(self) -> Completion:
        """The answer so far."""
        completion = self.assembler.completion()
        if isinstance(text := completion.message["content"], str):  # A key may have been split between chunks.
            whole = reply_redacted(text.encode(errors="surrogatepass"), self._link.endpoint.secrets)
            completion.message["content"] = whole.decode(errors="surrogatepass")
        return completion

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
