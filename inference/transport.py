"""HTTP to model endpoints: one pool for a worker, streams and bounded reads."""

import socket
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable
from time import monotonic
from typing import Any, TypeVar

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from ..protocol.codec import DecodeError, EncodeError, to_json
from ..protocol.link import MAX_KNOWN_ENDPOINTS, Gate, no_limit
from ..protocol.redaction import redacted, reply_redacted
from ..protocol.status import OutageStatus
from ..system.sockets import TCP_KEEPALIVE
from .endpoint import ModelEndpoint
from .faults import ModelFailure, status_fault, unreadable_reply
from .outage import Outage
from .settings import InferenceSettings

T = TypeVar("T")

NETWORK_FAULTS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)

_ERROR_BYTES = 1 << 16
_DONE = b"[DONE]"
# uvicorn, which serves vLLM and SGLang, closes a connection after 5 idle seconds. Leaving first avoids the race.
_KEEPALIVE = 4.0
_ACCEPTED_AFTER = 0.5  # Seconds without a refusal, after which a call counts as accepted.


class Pool:
    """A worker's connections, and what it knows of its endpoints."""

    def __init__(
        self,
        settings: InferenceSettings,
        gate: Gate = no_limit,
        on_first_answer: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.settings = settings
        self.gate = gate
        self.answered: dict[str, None] = {}  # The names of endpoints, in any worker of the daemon. Oldest first.
        self.outages: dict[ModelEndpoint, Outage] = {}
        self.counts: Counter[str] = Counter()  # Of retries, and of replayed and discarded tokens.
        self.unproven: dict[ModelLink, float] = {}  # Tries at endpoints that have never answered, and their starts.
        self._on_first_answer = on_first_answer
        self._http: aiohttp.ClientSession | None = None

    @property
    def http(self) -> aiohttp.ClientSession:
        if self._http is None:
            self._http = aiohttp.ClientSession(
                # The scheduler bounds the calls in flight. A second bound here would be a hidden queue.
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE, socket_factory=_watched_socket),
                # Rollouts of different clients share this pool, so nothing may carry over between calls.
                cookie_jar=aiohttp.DummyCookieJar(),
                trust_env=False,
                timeout=aiohttp.ClientTimeout(
                    sock_connect=self.settings.connect_timeout, sock_read=self.settings.read_timeout
                ),
                headers={"user-agent": "rolloutd"},
            )
        return self._http

    def note_first_answer(self, name: str) -> None:
        self.learn([name])
        self._on_first_answer(name)

    def learn(self, names: Iterable[str]) -> None:
        self.answered.update(dict.fromkeys(names))
        while len(self.answered) > MAX_KNOWN_ENDPOINTS:
            del self.answered[next(iter(self.answered))]

    def outage_of(self, endpoint: ModelEndpoint) -> Outage:
        if endpoint not in self.outages:
            self.outages[endpoint] = Outage(endpoint.name)
        return self.outages[endpoint]

    def review_outages(self) -> list[OutageStatus]:
        """Forget the outages that are over, and describe the rest."""
        self.outages = {endpoint: outage for endpoint, outage in self.outages.items() if not outage.over}
        return [status for outage in self.outages.values() if (status := outage.status())]

    async def aclose(self) -> None:
        if self._http is not None:
            await self._http.close()
            self._http = None


def _watched_socket(address: Any) -> socket.socket:
    """A socket on which TCP finds a dead machine within a minute. A long generation is just as silent."""
    watched = socket.socket(*address[:3])
    watched.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in zip(
        (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT), TCP_KEEPALIVE, strict=True
    ):
        watched.setsockopt(socket.IPPROTO_TCP, option, value)
    return watched


class ModelLink:
    """One try's way to an endpoint. `version` is the policy version in force as it began."""

    __slots__ = ("_endpoint", "committed", "headers", "pool", "version")

    def __init__(
        self, pool: Pool, endpoint: ModelEndpoint | None, headers: dict[str, str], version: int | None = None
    ) -> None:
        self.pool, self._endpoint, self.headers, self.version = pool, endpoint, headers, version
        self.committed = False  # A reader has seen a part of the answer, which a second answer would not continue.
        if endpoint and endpoint.name not in pool.answered:
            pool.unproven[self] = monotonic()

    @property
    def endpoint(self) -> ModelEndpoint:
        assert self._endpoint is not None, "a model whose client generates has no endpoint"
        return self._endpoint

    @property
    def others_were_accepted(self) -> bool:
        """Whether the endpoint is working on another call, though it has yet to answer any."""
        starts = (start for link, start in self.pool.unproven.items() if link._endpoint is self._endpoint)
        return monotonic() - next(starts, monotonic()) > _ACCEPTED_AFTER

    def close(self) -> None:
        self.pool.unproven.pop(self, None)

    def salted(self, body: dict[str, Any], sampling: dict[str, Any]) -> dict[str, Any]:
        """Keep the engine from reusing a prefix cache that older weights computed, unless the trainer has a salt."""
        return body if self.version is None or "cache_salt" in sampling else {**body, "cache_salt": str(self.version)}

    async def fetch(self, url: URL, body: dict[str, Any] | None, parse: Callable[[bytes], T]) -> T:
        """POST the body, or GET without one, and parse the reply. `parse` raises DecodeError at a bad one."""
        return await self.read(await self.open(url, body), parse)

    async def open(self, url: URL, body: dict[str, Any] | None) -> aiohttp.ClientResponse:
        """Send once, and return a successful response whose body the caller must read or close."""
        pool, endpoint = self.pool, self.endpoint
        method, data = ("GET", None) if body is None else ("POST", _JsonBody(body))
        proxy = endpoint.proxy if pool.settings.use_proxy else None
        response = await pool.http.request(
            method, url, data=data, headers=self.headers, allow_redirects=False, proxy=proxy
        )
        if response.status >= 300:
            said = await _read_at_most(response, _ERROR_BYTES)
            raise status_fault(endpoint, response.status, said, response.headers.get("retry-after"))
        if data is not None and endpoint.name not in pool.answered:
            pool.note_first_answer(endpoint.name)
        return response

    async def read(self, response: aiohttp.ClientResponse, parse: Callable[[bytes], T]) -> T:
        body = await _read_at_most(response, self.pool.settings.max_reply_bytes)
        self._check_size(len(body))
        try:
            return parse(reply_redacted(body, self.endpoint.reply_secrets))
        except DecodeError as error:
            raise unreadable_reply(self.endpoint, body, error) from None

    async def events(self, response: aiohttp.ClientResponse) -> AsyncGenerator[list[bytes]]:
        """The data of the server-sent events up to [DONE], with one list for all that came together.

        Nothing is read ahead, so a slow reader slows the endpoint.
        """
        size = 0
        partial: list[bytes] = []  # aiohttp's own line reader refuses long lines.
        data: list[bytes] = []
        while block := await response.content.readany():
            size += len(block)
            self._check_size(size)
            whole, newline, rest = block.rpartition(b"\n")
            if not newline:
                partial.append(rest)
                continue
            lines, partial = b"".join([*partial, whole]), [rest]
            events = []
            for line in reply_redacted(lines, self.endpoint.reply_secrets).split(b"\n"):
                if line.startswith(b"data:"):
                    data.append(line[5:].strip())
                elif data and not line.strip():
                    events.append(b"\n".join(data))
                    data.clear()
            if _DONE in events:
                yield events[: events.index(_DONE)]
                return
            yield events

    def network_fault(self, error: BaseException) -> ModelFailure:
        endpoint = self.endpoint
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            seconds = self.pool.settings.connect_timeout
            cause = f"cannot connect to {endpoint} within {seconds:g} s, the model.connect_timeout"
            fault = ModelFailure(cause, "model_unreachable", outage=True)
            fault.slow = True
            return fault
        if isinstance(error, aiohttp.SocketTimeoutError):
            cause = f"{endpoint} was silent for {self.pool.settings.read_timeout:g} s, the model.read_timeout"
            return ModelFailure(cause, "model_timeout", retryable=True)
        if isinstance(error, aiohttp.InvalidURL | aiohttp.NonHttpUrlClientError) and self.pool.settings.use_proxy:
            return ModelFailure(f"cannot use {endpoint}, or its proxy. Check HTTPS_PROXY and HTTP_PROXY", "model_url")
        if isinstance(error, aiohttp.ClientHttpProxyError | aiohttp.ClientProxyConnectionError):
            return self._proxy_fault(error)
        detail = redacted(f"{type(error).__name__}: {error}", endpoint.secrets)[:300]
        if isinstance(error, aiohttp.ClientSSLError | aiohttp.InvalidURL):
            return ModelFailure(f"cannot use {endpoint} ({detail}). Check base_url, and its certificate", "model_url")
        if isinstance(error, aiohttp.ClientConnectorError):
            cause = f"cannot connect to {endpoint} ({error.os_error}). Check base_url, and that the server is running"
            return ModelFailure(cause, "model_unreachable", outage=True)
        return ModelFailure(f"the connection to {endpoint} broke ({detail})", "model_unavailable", outage=True)

    def _proxy_fault(self, error: aiohttp.ClientHttpProxyError | aiohttp.ClientProxyConnectionError) -> ModelFailure:
        """Never quotes the error, which may hold the proxy's password."""
        proxy, variable = f"the proxy for {self.endpoint}", f"{self.endpoint.url.scheme.upper()}_PROXY"
        if isinstance(error, aiohttp.ClientProxyConnectionError):
            return ModelFailure(f"cannot connect to {proxy}. Check {variable}", "model_unreachable", outage=True)
        cause = f"{proxy} answered {error.status}. Check {variable}"
        return ModelFailure(
            cause, "model_unreachable" if error.status >= 500 else "model_url", outage=error.status >= 500
        )

    def _check_size(self, size: int) -> None:
        if size > (limit := self.pool.settings.max_reply_bytes):
            raise ModelFailure(
                f"the reply from {self.endpoint} is over {limit} bytes. Raise model.max_reply_bytes", "model_reply"
            )


class _JsonBody(aiohttp.Payload):
    """A request's body, which is freed once it is sent. aiohttp would keep a copy of the prompt until the reply."""

    def __init__(self, body: dict[str, Any]) -> None:
        super().__init__(None, content_type="application/json")
        try:
            self._data = to_json(body)
        except EncodeError as error:
            raise ModelFailure(f"the messages or settings are not JSON: {error}", "model_rejected") from None

    @property
    def size(self) -> int:
        return len(self._data)

    @property
    def consumed(self) -> bool:
        return not self._data

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self._data.decode(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        data, self._data = self._data, b""
        await writer.write(data)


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
