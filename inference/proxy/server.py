"""The HTTP server: one for a worker, shared by its rollouts."""

import contextlib
from collections.abc import AsyncIterator

import structlog
from aiohttp import HttpVersion11, web

from ...system.http import LoopbackServer
from .anthropic import anthropic_error
from .api import Rejected, json_response, openai_error
from .link import Link, ModelFault
from .routes import is_model_call, route

log = structlog.get_logger()


class Proxy(LoopbackServer):
    def __init__(self, max_body_bytes: int) -> None:
        super().__init__(self._handle, max_body_bytes)
        self._max_body_bytes = max_body_bytes
        self._links: dict[str, Link] = {}

    @contextlib.asynccontextmanager
    async def admit(self, link: Link) -> AsyncIterator[None]:
        """Honour the link's secrets inside this block. Leaving it ends the calls in flight."""
        self._links |= dict.fromkeys(link.secrets, link)
        try:
            yield
        finally:
            for secret in link.secrets:
                del self._links[secret]
            await link.hang_up()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        bearer = request.headers.get("Authorization", "").rpartition(" ")[2]
        key = bearer if bearer in self._links else request.headers.get("X-Api-Key", "")
        link = self._links.get(key)
        if link is None or link.revoked:
            problem = "the key is not that of a running rollout. Send $OPENAI_API_KEY or $ANTHROPIC_API_KEY."
            return _error_response(request, Rejected(problem, 401))
        by_command = key != link.agent_secret
        try:
            with link.request():
                if (request.content_length or 0) > self._max_body_bytes:
                    raise self._too_large()
                if request.headers.get("Expect", "").lower() == "100-continue" and request.version == HttpVersion11:
                    await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                    request.writer.output_size = 0  # Or aiohttp takes the response for begun.
                return await route(request, link, by_command=by_command)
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
        if by_command or link.callers.is_command(request.headers):  # The policy's own mistake, which is scored.
            return _error_response(request, error)
        link.last_rejection = f"{request.method} {request.path[:100]} got {error.status}: {error}"
        if is_model_call(request) and error.status != 429 and not isinstance(error, ModelFault):
            link.reject_call()
        return _error_response(request, error)

    def _too_large(self) -> Rejected:
        limit = f"{self._max_body_bytes} bytes. Send less, or raise max_agent_body_bytes under [model]."
        return Rejected(f"the body is larger than {limit}", 413)


def _error_response(request: web.Request, error: Rejected) -> web.Response:
    anthropic = "/messages" in request.path or "Anthropic-Version" in request.headers
    response = json_response(anthropic_error(error) if anthropic else openai_error(error), error.status)
    if not request.content.is_eof():
        response.force_close()
    return response
