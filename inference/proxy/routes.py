"""What each path does, for a request whose secret has been checked."""

import hashlib
from functools import partial

from aiohttp import web

from ...protocol.codec import DecodeError, from_json, to_json
from ..call import BYTES_PER_TOKEN, Caller
from .anthropic import AnthropicExchange
from .api import AgentCall, Exchange, Json, Rejected, json_response
from .chat import ChatExchange
from .history import with_one_system_message
from .link import Link
from .responses import ResponsesExchange
from .streaming import AgentStream, whole_reply

HIDDEN_HEADER = "X-Rolloutd-Hidden"

# Parsing blocks the worker's loop for each value, and a body of tiny ones would hold it for a minute. Counting the
# marks between values is quick. Base64 has none, and text with this many outgrows any context window.
MAX_JSON_MARKS = 1 << 22

_MODEL_PATHS = ("/chat/completions", "/responses", "/messages")
_COUNT_PATHS = ("/responses/input_tokens", "/messages/count_tokens")
_TOKENS_PER_MEDIUM = 1000


def is_model_call(request: web.Request) -> bool:
    return request.method == "POST" and _path(request) in _MODEL_PATHS


def _path(request: web.Request) -> str:
    # OpenAI's base URL ends in /v1 and Anthropic's does not, and clients differ on who adds it.
    return request.path.rstrip("/").removeprefix("/v1").removeprefix("/v1")


async def route(request: web.Request, link: Link, *, by_command: bool) -> web.StreamResponse:
    """`by_command` is whether the request's key shows that it comes from a command that the agent ran."""
    path = _path(request)
    if is_model_call(request):
        return await _complete(request, path, link, by_command)
    if request.method == "POST" and path in _COUNT_PATHS:
        call = _read(path, await link.read(request), link).call
        return json_response({"object": "response.input_tokens", "input_tokens": _estimate_tokens(call)})
    if request.method == "GET" and path == "/models":
        name = link.model_name
        return json_response(
            {"object": "list", "data": [_model(name)], "has_more": False, "first_id": name, "last_id": name}
        )
    if request.method == "GET" and path.startswith("/models/"):
        return json_response(_model(path.removeprefix("/models/")))  # Every name leads to the trainer's model.
    if path == "/mcp":
        if link.mcp is None:
            raise Rejected("this rollout offers no tools. Pass tools=[...] to run_agent.", 404)
        return await link.mcp(request)
    served = ", ".join(f"/v1{each}" for each in _MODEL_PATHS)
    raise Rejected(f"the proxy does not serve this. Model calls are POSTs to {served}.", 404)


async def _complete(request: web.Request, path: str, link: Link, by_command: bool) -> web.StreamResponse:
    body = await link.read(request)
    exchange = _read(path, body, link)
    digest = hashlib.sha256(body).digest() if exchange.streamed else b""  # Only a stream can be dropped.
    del body  # The call may take minutes.
    if by_command:
        caller, hidden = Caller.SIDE, True
    elif link.hidden_calls and request.headers.get(HIDDEN_HEADER, "").lower() in ("1", "true"):
        caller, hidden = Caller.MAIN, True
    else:
        caller = link.callers.identify(exchange.call, request.headers)
        hidden = caller is Caller.SIDE
    retry = True if digest in link.dropped else _says_retry(request)
    ask = partial(link.answer, exchange.call, caller, hidden=hidden, retry=retry)
    if not exchange.streamed:
        return await whole_reply(request, exchange, ask())
    link.dropped.discard(digest)
    stream = AgentStream(request, exchange)
    try:
        return await stream.relay(lambda emit: ask(emit=emit))
    finally:
        if stream.midway and not hidden and not link.revoked:
            link.dropped.add(digest)


def _says_retry(request: web.Request) -> bool | None:
    """The openai and anthropic SDKs number their attempts. With other clients, nobody knows."""
    attempt = request.headers.get("X-Stainless-Retry-Count")
    return None if attempt is None else attempt != "0"


def _read(path: str, data: bytes, link: Link) -> Exchange:
    if len(data) > MAX_JSON_MARKS and sum(map(data.count, (b",", b"{", b"["))) > MAX_JSON_MARKS:
        raise Rejected(f"the body has more than {MAX_JSON_MARKS} commas and opening brackets. Send less.", 413)
    try:
        body = from_json(data, Json)
    except DecodeError as error:
        raise Rejected(f"the body is not a JSON object: {error}") from None
    if path.startswith("/responses"):
        exchange = ResponsesExchange(body, link.stored)
    elif path.startswith("/messages"):
        exchange = AnthropicExchange(body)
    else:
        exchange = ChatExchange(body, link.known_messages)
    exchange.call.messages = with_one_system_message(exchange.call.messages)
    if not exchange.call.messages:
        raise Rejected("the call has no messages")
    if not link.media_urls:
        _refuse_remote_media(exchange.call)
    return exchange


def _media(call: AgentCall) -> list[Json]:
    lists = (message["content"] for message in call.messages if isinstance(message["content"], list))
    return [part for parts in lists for part in parts if part["type"] != "text"]


def _refuse_remote_media(call: AgentCall) -> None:
    """The engine would fetch the URL, which would give a closed sandbox the engine's network."""
    for part in _media(call):
        source = part[part["type"]]
        url = source.get("url", source.get("file_url", "data:")) if isinstance(source, dict) else source
        if not (isinstance(url, str) and url.startswith("data:")):
            raise Rejected("media must come as data: URLs, unless the environment passes media_urls=True")


def _estimate_tokens(call: AgentCall) -> int:
    """Agents count tokens to decide when to compact. A chat engine has no standard route for it."""
    media = _media(call)
    text_bytes = len(to_json([call.messages, call.tools])) - len(to_json(media))
    return text_bytes // BYTES_PER_TOKEN + len(media) * _TOKENS_PER_MEDIUM


def _model(name: str) -> Json:
    openai = {"object": "model", "created": 0, "owned_by": "rolloutd"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    return {"id": name, **openai, **anthropic}
