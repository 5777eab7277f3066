"""One try at a call on the chat route, whole or streamed. A refused request is repaired and sent again at once."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import TypeVar

import aiohttp

from ..protocol.codec import DecodeError
from ..protocol.overflow import ContextOverflow
from ..protocol.redaction import reply_redacted
from ..protocol.trace import Message
from .assembler import Assembler
from .call import ModelCall
from .completion import Completion, read_completion
from .discovery import EngineInfo
from .faults import ModelFailure, unreadable_reply
from .messages import reasoning_of, text_of
from .repairs import MAX_REPAIRS, Body, length_limit, repaired, with_length_limit
from .transport import NETWORK_FAULTS, ModelLink

T = TypeVar("T")
Emit = Callable[[str, str], Awaitable[None]]  # Takes the next reasoning and text of a streamed answer.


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


async def emit_any(emit: Emit, message: Message) -> None:
    """Pass on the reasoning and text of a message or a delta, if it has any."""
    reasoning, text = reasoning_of(message), text_of(message)
    if reasoning or text:
        await emit(reasoning, text)


class Upstream:
    """One try at a streamed call. The first chunk commits it."""

    def __init__(self, link: ModelLink, emit: Emit) -> None:
        self.assembler = Assembler()
        self._link = link
        self._emit = emit

    async def send(self, body: Body) -> Completion:
        """Returns only a whole answer. A cancel closes the connection."""
        repairs = 0
        while True:
            try:
                return await self._send(body)
            except (ContextOverflow, ModelFailure) as fault:
                if self._link.committed:
                    raise
                body, repairs = _next_body(body, fault, repairs), repairs + 1

    def completion(self) -> Completion:
        """The answer so far."""
        completion = self.assembler.completion()
        if isinstance(text := completion.message["content"], str):  # A key may have been split between chunks.
            whole = reply_redacted(text.encode(errors="surrogatepass"), self._link.endpoint.reply_secrets)
            completion.message["content"] = whole.decode(errors="surrogatepass")
        return completion

    async def _send(self, body: Body) -> Completion:
        link = self._link
        streamed = {**body, "stream": True, "stream_options": {"include_usage": True}}
        response = await link.open(link.endpoint.chat_url, streamed)
        if response.content_type != "text/event-stream":  # The endpoint does not stream.
            return await link.read(response, read_completion)
        try:
            await self._read(response)
        except (ModelFailure, *NETWORK_FAULTS) as error:
            if not link.committed:
                raise
            if not self.assembler.finish_reason:  # Otherwise only the usage is lost.
                fault = error if isinstance(error, ModelFailure) else link.network_fault(error)
                raise ModelFailure(f"a stream was cut midway: {fault}", "model_stream_cut", retryable=True) from None
        finally:
            response.release()  # This closes the connection unless the body has ended.
        return self.completion()

    async def _read(self, response: aiohttp.ClientResponse) -> None:
        async with aclosing(self._link.events(response)) as batches:
            async for events in batches:
                try:
                    self._take(events)
                finally:  # What came before a bad event has committed the try, so the reader gets that too.
                    if self._link.committed:
                        await emit_any(self._emit, self.assembler.take_unread())
        # [DONE] proves nothing: engines also send it after giving up.
        if self.assembler.finish_reason is None:
            cause = f"{self._link.endpoint} ended its stream with no finish reason"
            raise ModelFailure(cause, "model_stream_cut", retryable=True)

    def _take(self, events: list[bytes]) -> None:
        for event in filter(None, events):
            try:
                self.assembler.add(event)
            except DecodeError as error:
                raise unreadable_reply(self._link.endpoint, event, error) from None
            self._link.committed = True
