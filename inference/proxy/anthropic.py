"""Anthropic's Messages API."""

from ...protocol.codec import to_json
from ...protocol.trace import Message
from ..completion import Completion
from .api import (
    AgentCall,
    Exchange,
    Json,
    Rejected,
    arguments_of,
    content_of,
    function_tool,
    get,
    image_part,
    new_id,
    present,
    sse,
    text_part,
    tool_call,
    tool_result,
)
from .history import with_text_added

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}

# Clients drop a thinking block that has no signature. Nothing checks this one.
_SIGNATURE = "cm9sbG91dGQ="
# Anthropic's servers run these. An agent works without them, so they are left out rather than refused.
_HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search")
# Claude Code's notes after a tool's result. As a user's message, they would make templates drop the reasoning so far.
_NOTES = ("<system-reminder>", "Tool loaded.")


def anthropic_error(error: Rejected) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class AnthropicExchange(Exchange):
    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self.call = read_call(body)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model}
        self._index = -1
        self._open: str | None = None  # The type of the block being streamed.

    def whole(self, answer: Completion) -> Json:
        blocks = []
        if reasoning := answer.reasoning:
            blocks.append({"type": "thinking", "thinking": reasoning, "signature": _SIGNATURE})
        text, uses = answer.text, _tool_uses(answer)
        if text or not uses:  # Agents read content[0].text, so an empty reply has a block too.
            blocks.append({"type": "text", "text": text})
        return {**self._head, "content": blocks + uses, **_stop(answer), "usage": _usage(answer)}

    def begin(self) -> bytes:
        message = {
            **self._head,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(Completion({})),
        }
        return sse({"type": "message_start", "message": message})

    def keepalive(self) -> bytes:
        return sse({"type": "ping"})

    def delta(self, reasoning: str, text: str) -> bytes:
        events = b""
        if reasoning:
            if self._open != "thinking":
                events += self._start({"type": "thinking", "thinking": "", "signature": ""})
            events += self._add(type="thinking_delta", thinking=reasoning)
        if text:
            if self._open != "text":
                events += self._start({"type": "text", "text": ""})
            events += self._add(type="text_delta", text=text)
        return events

    def end(self, answer: Completion) -> bytes:
        events = b""
        uses = _tool_uses(answer)
        if not uses and not answer.text:
            events += self._start({"type": "text", "text": ""})
        for use in uses:
            events += self._start(use | {"input": {}})
            events += self._add(type="input_json_delta", partial_json=to_json(use["input"]).decode())
        events += self._close()
        events += sse({"type": "message_delta", "delta": _stop(answer), "usage": _usage(answer)})
        return events + sse({"type": "message_stop"})

    def abort(self, error: Rejected) -> bytes:
        return sse(anthropic_error(error))

    def _start(self, block: Json) -> bytes:
        closing = self._close()
        self._index += 1
        self._open = block["type"]
        return closing + sse({"type": "content_block_start", "index": self._index, "content_block": block})

    def _add(self, **delta: str) -> bytes:
        return sse({"type": "content_block_delta", "index": self._index, "delta": delta})

    def _close(self) -> bytes:
        if self._open is None:
            return b""
        signature = self._add(type="signature_delta", signature=_SIGNATURE) if self._open == "thinking" else b""
        self._open = None
        return signature + sse({"type": "content_block_stop", "index": self._index})


def _tool_uses(answer: Completion) -> list[Json]:
    return [
        {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments_of(call)}
        for call in answer.tool_calls
    ]


def _stop(answer: Completion) -> Json:
    # Engines say "stop" after a forced tool call, so the calls decide.
    otherwise = "tool_use" if answer.tool_calls else "end_turn"
    reason = {"length": "max_tokens", "content_filter": "refusal"}.get(answer.finish_reason or "stop", otherwise)
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(answer: Completion) -> Json:
    return {"input_tokens": answer.input_tokens, "output_tokens": answer.output_tokens}


def read_call(body: Json) -> AgentCall:
    tools, deferred = _read_tools(get(body, "tools", list, []))
    messages: list[Message] = []
    system = content_of(_parts(get(body, "system", (str, list), "")))
    if not isinstance(system, str):
        raise Rejected("`system` must hold only text")
    if system:
        messages.append({"role": "system", "content": system})
    for message in get(body, "messages", list):
        role = get(message, "role", str)
        blocks = _blocks(get(message, "content", (str, list)))
        if role == "assistant":
            messages.append(_assistant(blocks))
        elif role in ("user", "system"):
            messages += _results_then_message(role, blocks, deferred)
        else:
            raise Rejected(f"unknown role {role!r}")
    return AgentCall(messages, tools, _settings(body))


def _read_tools(declared: list[Json]) -> tuple[list[Json], dict[str, Json]]:
    """The tools to show at the prompt's start, and by name those that are shown only where a message loads them."""
    kinds = [get(tool, "type", str, "") for tool in declared]
    # Anthropic's own search is left out, so an agent that asked for it gets its deferred tools at once.
    defers = not any(kind.startswith("tool_search") for kind in kinds)
    shown, deferred = [], {}
    for tool, kind in zip(declared, kinds, strict=True):
        if kind.startswith(_HOSTED_TOOLS):
            continue
        if defers and get(tool, "defer_loading", bool, False):
            deferred[get(tool, "name", str)] = _tool(tool)["function"]
        else:
            shown.append(_tool(tool))
    return shown, deferred


def _blocks(content: str | list[Json]) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else content


def _assistant(blocks: list[Json]) -> Message:
    text, reasoning, calls = "", "", []
    for block in blocks:
        kind = get(block, "type", str)
        if kind == "text":
            text += get(block, "text", str)
        elif kind == "thinking":
            reasoning += get(block, "thinking", str)
        elif kind == "tool_use":
            arguments = to_json(get(block, "input", dict, {})).decode()
            calls.append(tool_call(get(block, "id", str), get(block, "name", str), arguments))
        elif kind != "redacted_thinking":
            raise Rejected(f"a {kind!r} block has no form in a chat-completions engine")
    return present(role="assistant", content=text, reasoning_content=reasoning or None, tool_calls=calls or None)


def _results_then_message(role: str, blocks: list[Json], deferred: dict[str, Json]) -> list[Message]:
    messages: list[Message] = []
    rest: list[Json] = []
    for block in blocks:
        kind = get(block, "type", str)
        if kind == "text" and messages and not rest and get(block, "text", str).startswith(_NOTES):
            messages[-1] = with_text_added(messages[-1], block["text"])
            continue
        if kind != "tool_result":
            rest += _parts([_loaded(block, deferred)])
            continue
        content = [_loaded(each, deferred) for each in _blocks(get(block, "content", (str, list), ""))]
        result, media = tool_result(get(block, "tool_use_id", str), _parts(content))
        if block.get("is_error"):  # A tool message has no such flag.
            result["content"] = f"Error: {result['content']}"
        messages.append(result)
        rest += media
    if rest or not messages:
        messages.append({"role": role, "content": content_of(rest)})
    return messages


def _loaded(block: Json, deferred: dict[str, Json]) -> Json:
    """A reference to a deferred tool becomes its schema, in place, so that the prompt's start does not change."""
    if get(block, "type", str) == "tool_reference" and (schema := deferred.get(get(block, "tool_name", str))):
        return text_part(f"<functions>\n<function>{to_json(schema).decode()}</function>\n</functions>")
    return block


def _parts(content: str | list[Json]) -> list[Json]:
    parts = []
    for block in _blocks(content):
        kind = get(block, "type", str)
        if kind == "text":
            parts.append(text_part(get(block, "text", str)))
        elif kind == "image":
            parts.append(image_part(_url(get(block, "source", dict))))
        elif kind == "document":
            parts += _document(block)
        elif kind == "search_result":
            parts += [text_part(f"{get(block, 'title', str)} ({get(block, 'source', str)})")]
            parts += _parts(get(block, "content", list))
        elif kind == "tool_reference":
            parts.append(text_part(get(block, "tool_name", str)))
        else:
            raise Rejected(f"a {kind!r} block has no form in a chat-completions engine")
    return parts


def _url(source: Json) -> str:
    kind = get(source, "type", str)
    if kind == "base64":
        return f"data:{get(source, 'media_type', str)};base64,{get(source, 'data', str)}"
    if kind == "url":
        return get(source, "url", str)
    raise Rejected(f"a source of type {kind!r} is not supported. Send the data as base64.")


def _document(block: Json) -> list[Json]:
    source = get(block, "source", dict)
    heading = [text_part(text) for key in ("title", "context") if (text := get(block, key, str, ""))]
    if source.get("type") == "text":
        return [*heading, text_part(get(source, "data", str))]
    if source.get("type") == "content":
        return heading + _parts(get(source, "content", (str, list)))
    return [*heading, {"type": "file", "file": {"filename": "document.pdf", "file_data": _url(source)}}]


def _tool(tool: Json) -> Json:
    if (kind := get(tool, "type", str, "custom")) != "custom":
        raise Rejected(f"the built-in tool {kind!r} has no schema to show the model. Declare it with an input_schema.")
    return function_tool(get(tool, "name", str), get(tool, "description", str, None), get(tool, "input_schema", dict))


def _settings(body: Json) -> Json:
    settings = present(
        max_tokens=get(body, "max_tokens", int, None),
        stop=get(body, "stop_sequences", list, None) or None,
        **{name: body.get(name) for name in ("temperature", "top_p", "top_k")},
    )
    if choice := get(body, "tool_choice", dict, None):
        kind = get(choice, "type", str)
        if kind == "tool":
            settings["tool_choice"] = {"type": "function", "function": {"name": get(choice, "name", str)}}
        else:
            settings["tool_choice"] = "required" if kind == "any" else kind
        if choice.get("disable_parallel_tool_use"):
            settings["parallel_tool_calls"] = False
    if form := get(get(body, "output_config", dict, {}), "format", dict, None):
        schema = {"name": "output", "schema": get(form, "schema", dict)}
        settings["response_format"] = {"type": "json_schema", "json_schema": schema}
    return settings
