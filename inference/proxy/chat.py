"""OpenAI's Chat Completions, which is also what the engine speaks."""

import time

from aiohttp import web

from ...protocol.trace import Message
from ..completion import Completion
from ..messages import reasoning_of
from ..prefixes import PrefixCache
from .api import (
    AgentCall,
    Exchange,
    Json,
    Rejected,
    content_of,
    get,
    json_response,
    new_id,
    openai_error,
    present,
    sse,
    text_part,
    tool_call,
)

KnownMessages = PrefixCache[tuple[Json, Message]]  # Each as the agent sent it, and as the model sees it.

# Engines take many more, and some pick another adapter, template or prompt. Those are the trainer's to send.
_PASSED_ON = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "stop",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "reasoning_effort",
)


class ChatExchange(Exchange):
    def __init__(self, body: Json, known: KnownMessages) -> None:
        super().__init__(body)
        if get(body, "n", int, 1) != 1:
            raise Rejected("`n` must be 1, since a turn has one reply. Make one call for each reply.")
        if body.get("functions"):
            raise Rejected("`functions` is not supported. Send `tools`.")
        extra = present(**{name: body.get(name) for name in _PASSED_ON})
        extra |= present(**{(limit := _limit_name(body)): get(body, limit, int, None)})
        messages = _messages(get(body, "messages", list), known)
        self.call = AgentCall(messages, [_tool(tool) for tool in get(body, "tools", list, [])], extra)
        self._wants_usage = get(get(body, "stream_options", dict, {}), "include_usage", bool, False)
        self._head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": self.model}

    def whole(self, answer: Completion) -> Json:
        message = {"role": "assistant", "content": answer.text, **_reasoning_fields(answer.reasoning)}
        if answer.tool_calls:
            message |= {"content": answer.text or None, "tool_calls": answer.tool_calls}
        choice = {"index": 0, "message": message, "finish_reason": answer.finish_reason or "stop", "logprobs": None}
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": answer.usage}

    def begin(self) -> bytes:
        return self._chunk({"role": "assistant", "content": ""})

    def keepalive(self) -> bytes:
        return self._chunk({})

    def delta(self, reasoning: str, text: str) -> bytes:
        return self._chunk(_reasoning_fields(reasoning) | present(content=text or None))

    def end(self, answer: Completion) -> bytes:
        calls = [{"index": index, **call} for index, call in enumerate(answer.tool_calls)]
        events = [self._chunk({"tool_calls": [call]}) for call in calls]
        events.append(self._chunk({}, answer.finish_reason or "stop"))
        if self._wants_usage:
            events.append(self._event(choices=[], usage=answer.usage))
        return b"".join(events) + b"data: [DONE]\n\n"

    def abort(self, error: Rejected) -> bytes:
        return sse(openai_error(error), named=False)

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> bytes:
        return self._event(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _event(self, **fields: object) -> bytes:
        return sse({**self._head, "object": "chat.completion.chunk", **fields}, named=False)


def chat_response(completion: Completion, request: Json, **choice: object) -> web.Response:
    """A finished completion as an engine would answer `request`: streamed, or whole with `choice`'s extra fields."""
    chunks = _chunks_of(completion, str(request.get("model")))
    if request.get("stream"):
        events = b"".join(sse(chunk, named=False) for chunk in chunks)
        return web.Response(body=events + b"data: [DONE]\n\n", content_type="text/event-stream")
    choice |= {"index": 0, "message": completion.message, "finish_reason": completion.finish_reason or "stop"}
    return json_response({**chunks[-1], "object": "chat.completion", "choices": [choice]})


def _chunks_of(completion: Completion, model: str) -> list[Json]:
    head = {"id": new_id("chatcmpl-"), "object": "chat.completion.chunk", "created": int(time.time()), "model": model}
    delta = dict(completion.message)
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
    return [
        {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": completion.finish_reason or "stop"}]},
        {**head, "choices": [], "usage": completion.usage},
    ]


def chat_refusal(message: str) -> web.Response:
    """An error with status 400, which no SDK retries."""
    return json_response(openai_error(Rejected(message)), 400)


def _messages(sources: list[Json], known: KnownMessages) -> list[Message]:
    """Only what an earlier request did not have is checked and converted. The caller may edit what it gets."""
    pairs = known.find(sources)
    pairs += [(source, _message(source)) for source in sources[len(pairs) :]]
    known.keep([source for source, _ in pairs], pairs)  # The older copies, whose texts the rollout already holds.
    return [message.copy() for _, message in pairs]


def _message(source: Json) -> Message:
    """Keep what the model sees. Client libraries add fields of their own, which strict engines refuse."""
    role = get(source, "role", str)
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise Rejected(f"unknown role {role!r}")
    content = get(source, "content", (str, list), "")
    if isinstance(content, list):
        content = content_of([_part(part) for part in content])
    # Few chat templates know the developer role.
    message: Message = {"role": "system" if role == "developer" else role, "content": content}
    if role == "tool":
        message["tool_call_id"] = get(source, "tool_call_id", str)
    if name := get(source, "name", str, ""):
        message["name"] = name
    if reasoning := reasoning_of(source):
        message["reasoning_content"] = reasoning
    if calls := get(source, "tool_calls", list, []):
        message["tool_calls"] = [_tool_call(call) for call in calls]
    return message


def _part(part: Json) -> Json:
    kind = get(part, "type", str)
    if kind in ("text", "refusal"):
        return text_part(get(part, kind, str))
    return {"type": kind, kind: get(part, kind, (dict, str))}


def _tool_call(call: Json) -> Json:
    function = get(call, "function", dict)
    plain = tool_call(get(call, "id", str), get(function, "name", str), get(function, "arguments", str, ""))
    return plain | present(extra_content=call.get("extra_content"))  # Gemini refuses a history without its signatures.


def _limit_name(body: Json) -> str:
    """The agent's own name for its length limit, as some endpoints take only one of the two."""
    return "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"


def _tool(tool: Json) -> Json:
    function = get(tool, "function", dict)
    get(function, "name", str)
    return {"type": "function", "function": function}


def _reasoning_fields(reasoning: str) -> Json:
    """Under both names, so that an agent works the same on every engine."""
    return {"reasoning_content": reasoning, "reasoning": reasoning} if reasoning else {}
