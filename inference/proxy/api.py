"""What the three APIs have in common: a call in chat form, and a writer that puts the reply in the API's own."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from ...protocol.codec import DecodeError, from_json, to_json
from ...protocol.trace import Message
from ..completion import Completion

Json = dict[str, Any]

_KIND_NAMES = {str: "text", list: "a list", dict: "an object", bool: "true or false", int: "a whole number"}


class Rejected(Exception):
    """A call that the proxy answers with an HTTP error."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


@dataclass(slots=True)
class AgentCall:
    messages: list[Message]
    tools: list[Json]
    extra: Json  # Other chat-completions fields.


class Exchange(ABC):
    """One request and its reply, in one API.

    Text and reasoning are streamed as they come. Tool calls go out whole, with the end: engines interleave
    the fragments of parallel calls, which only Chat Completions can express, and an agent must not act on a
    call that the trace will never hold.
    """

    call: AgentCall

    def __init__(self, body: Json) -> None:
        self.model: str = get(body, "model", str, "")
        self.streamed: bool = get(body, "stream", bool, False)

    @abstractmethod
    def whole(self, answer: Completion) -> Json:
        """The body of an unstreamed reply."""

    @abstractmethod
    def begin(self) -> bytes:
        """The events that open a stream."""

    @abstractmethod
    def keepalive(self) -> bytes:
        """An event that adds nothing. Some agents ignore comments, and ask again after minutes without an event."""

    @abstractmethod
    def delta(self, reasoning: str, text: str) -> bytes: ...

    @abstractmethod
    def end(self, answer: Completion) -> bytes: ...

    @abstractmethod
    def abort(self, error: Rejected) -> bytes:
        """The event that ends a stream as failed."""


def get(source: Any, key: str, kind: type | tuple[type, ...], default: Any = ...) -> Any:
    """A field of an object in a request, checked. Null counts as absent, and without a default that is an error."""
    if not isinstance(source, dict):
        raise Rejected(f"expected an object with `{key}`, got {to_json(source)[:60].decode(errors='replace')}")
    value = source.get(key)
    if value is None:
        if default is ...:
            raise Rejected(f"`{key}` is missing")
        return default
    if not isinstance(value, kind):
        kinds = kind if isinstance(kind, tuple) else (kind,)
        raise Rejected(f"`{key}` must be {' or '.join(_KIND_NAMES.get(each, 'a fraction') for each in kinds)}")
    return value


def present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def json_response(body: Json, status: int = 200) -> web.Response:
    return web.Response(status=status, body=to_json(body), content_type="application/json")


def sse(data: Json, *, named: bool = True) -> bytes:
    name = b"event: %s\n" % data["type"].encode() if named else b""
    return b"%sdata: %s\n\n" % (name, to_json(data))


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def content_of(parts: list[Json], separator: str = "\n") -> str | list[Json]:
    """Plain text where that loses nothing. Agents switch between the two forms to move their cache marks."""
    if all(part["type"] == "text" for part in parts):
        return separator.join(part["text"] for part in parts)
    return parts


def tool_result(call_id: str, parts: list[Json]) -> tuple[Message, list[Json]]:
    """A tool message, and the media that it cannot hold, for a user message after it."""
    text = content_of([part for part in parts if part["type"] == "text"])
    media = [part for part in parts if part["type"] != "text"]
    return {"role": "tool", "tool_call_id": call_id, "content": text}, media


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    parameters = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": present(name=name, description=description, parameters=parameters)}


def arguments_of(call: Json) -> Json:
    """A tool call's arguments. Broken ones read as none, so the agent tells the model what is missing."""
    try:
        arguments = from_json(call["function"]["arguments"])
    except DecodeError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def openai_error(error: Rejected) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(error.status)
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}
