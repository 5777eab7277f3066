"""HTTP to model endpoints: one pool for a worker, retries, streams and bounded reads."""

import asyncio
import random
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp
from yarl import URL

from ..protocol.codec import DecodeError, EncodeError, from_json, to_json
from ..protocol.redaction import redacted, reply_redacted
from .completion import Assembler, Chunk, Completion, chunks_of, read_completion
from .endpoint import ModelEndpoint
from .faults import ModelFailure, inline_fault, is_error, status_fault, unreadable_reply
from .settings import InferenceSettings

T = TypeVar("T")

NETWORK_FAULTS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)

_ERROR_BYTES = 1 << 16
# uvicorn, which serves vLLM and SGLang, closes a connection after 5 idle seconds. Leaving first avoids the race.
_KEEPALIVE = 4.0
# Jitter must not draw from the global generator, which an environment may have seeded.
_jitter = random.SystemRandom()


class Pool:
    """A worker's connections."""

    def __init__(self, settings: InferenceSettings) -> None:
        self.settings = settings
        self._http: aiohttp.ClientSession | None = None

    @property
    def http(self) -> aiohttp.ClientSession:
        if self._http is None:
            self._http = aiohttp.ClientSession(
                # The scheduler bounds the calls in flight. A second bound here would be a hidden queue.
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE),
                # Rollouts of different clients share this pool, so nothing may carry over between calls.
                cookie_jar=aiohttp.DummyCookieJar(),
                trust_env=False,
                timeout=aiohttp.ClientTimeout(
                    sock_connect=self.settings.connect_timeout, sock_read=self.settings.read_timeout
                ),
                headers={"user-agent": "rolloutd"},
            )
        return self._http

    async def aclose(self) -> None:
        if self._http is not None:
            await self._http.close()
            self._http = None


@dataclass(slots=True)
class ModelLink:
    """One rollout's way to one endpoint."""

    pool: Pool
    endpoint: ModelEndpoint
    headers: dict[str, str]
    deadline: float | None

    async def fetch(self, url: URL, body: dict[str, Any] | None, parse: Callable[[bytes], T]) -> T:
        """POST the body, or GET without one, and parse the reply. `parse` raises DecodeError at a bad one."""
        data = None if body is None else encode(body)

        async def attempt() -> T:
            return await self.read(await self.open(url, data), parse)

        return await self.retrying(attempt)

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        settings = self.pool.settings
        tries, retries = 0, settings.retries
        while True:
            try:
                return await attempt()
            except NETWORK_FAULTS as error:
                fault = self.network_fault(error)
                if isinstance(error, aiohttp.ConnectionTimeoutError) and not self.endpoint.has_answered:
                    retries = min(retries, 1)  # Most likely a wrong address, and each try is slow.
            except ModelFailure as error:
                fault = error
            if not fault.retryable:
                raise fault
            backoff = min(settings.backoff * 2 ** min(tries, 30), settings.max_backoff)
            wait = fault.retry_after + backoff * _jitter.uniform(0.5, 1)
            tries += 1
            late = self.deadline is not None and asyncio.get_running_loop().time() + wait >= self.deadline
            if late or tries > retries:
                why = f"a retry in {wait:.1f} s would miss the deadline" if late else "see model.retries"
                raise ModelFailure(f"{fault} (attempt {tries}; {why})", fault.code, retryable=True)
            await asyncio.sleep(wait)

    async def open(self, url: URL, data: bytes | None) -> aiohttp.ClientResponse:
        """Send once, and return a successful response whose body the caller must read or close."""
        method = "GET" if data is None else "POST"
        response = await self.pool.http.request(method, url, data=data, headers=self.headers, allow_redirects=False)
        self.endpoint.has_answered = True
        if response.status >= 300:
            body = await _read_at_most(response, _ERROR_BYTES)
            raise status_fault(self.endpoint, response.status, body, response.headers.get("retry-after"))
        return response

    async def read(self, response: aiohttp.ClientResponse, parse: Callable[[bytes], T]) -> T:
        body = await _read_at_most(response, self.pool.settings.max_reply_bytes)
        self._check_size(len(body))
        try:
            return parse(reply_redacted(body, self.endpoint.secrets))
        except DecodeError as error:
            raise unreadable_reply(self.endpoint, body, error) from None

    async def events(self, response: aiohttp.ClientResponse) -> AsyncGenerator[bytes]:
        """The data of each server-sent event. Nothing is read ahead, so a slow reader slows the endpoint."""
        size = 0
        partial: list[bytes] = []  # aiohttp's own line reader refuses long lines.
        data: list[bytes] = []
        while block := await response.content.readany():
            size += len(block)
            self._check_size(size)
            *lines, rest = block.split(b"\n")
            if lines:
                lines[0] = b"".join([*partial, lines[0]])
                partial.clear()
            partial.append(rest)
            for line in lines:
                if line.startswith(b"data:"):
                    data.append(line[5:].strip())
                elif data and not line.strip():
                    yield reply_redacted(b"\n".join(data), self.endpoint.secrets)
                    data.clear()
        if b"".join([*data, *partial]).strip().endswith(b"[DONE]"):  # Some servers leave out the last blank line.
            yield b"[DONE]"

    def network_fault(self, error: Exception) -> ModelFailure:
        endpoint = self.endpoint
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            seconds = self.pool.settings.connect_timeout
            cause = f"cannot connect to {endpoint} within {seconds:g} s, the model.connect_timeout"
            return ModelFailure(cause, "model_unreachable", retryable=True)
        if isinstance(error, aiohttp.SocketTimeoutError):
            cause = f"{endpoint} was silent for {self.pool.settings.read_timeout:g} s, the model.read_timeout"
            return ModelFailure(cause, "model_timeout", retryable=True)
        detail = redacted(f"{type(error).__name__}: {error}", endpoint.secrets)[:300]
        if isinstance(error, aiohttp.ClientSSLError | aiohttp.InvalidURL):
            return ModelFailure(f"cannot use {endpoint} ({detail}). Check base_url, and its certificate", "model_url")
        if isinstance(error, aiohttp.ClientConnectorError):
            cause = f"cannot connect to {endpoint} ({error.os_error}). Check base_url, and that the server is running"
            return ModelFailure(cause, "model_unreachable", retryable=True)
        return ModelFailure(f"the connection to {endpoint} broke ({detail})", "model_unavailable", retryable=True)

    def _check_size(self, size: int) -> None:
        if size > (limit := self.pool.settings.max_reply_bytes):
            raise ModelFailure(
                f"the reply from {self.endpoint} is over {limit} bytes. Raise model.max_reply_bytes", "model_reply"
            )


def encode(body: dict[str, Any]) -> bytes:
    try:
        return to_json(body)
    except EncodeError as error:
        raise ModelFailure(f"the messages or settings are not JSON: {error}", "model_rejected") from None


async def _read_at_most(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """Stops within a block of the limit. The connection is closed unless the body was read to its end."""
    blocks, size, content = [], 0, response.content
    try:
        while size <= limit and not content.at_eof():
            block = await content.readany()
            blocks.append(block)
            size += len(block)
    finally:
        response.release()
    return b"".join(blocks)


class Upstream:
    """Retries end with the first chunk: after it, the reader has seen text that a second answer would not continue."""

    def __init__(self, link: ModelLink, body: dict[str, Any]) -> None:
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
            whole = reply_redacted(text.encode(errors="surrogatepass"), self._link.endpoint.secrets)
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
