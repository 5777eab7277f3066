"""OpenAI's Responses API."""

import time
from dataclasses import dataclass, field
from typing import Any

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
    openai_error,
    present,
    sse,
    text_part,
    tool_call,
    tool_result,
)
from .history import with_text_added

# OpenAI's servers run these. An agent works without them, so they are left out rather than refused.
_HOSTED_TOOLS = ("web_search", "file_search", "code_interpreter", "image_generation", "tool_search")

_DEFAULT_NAMESPACE = "functions"
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


@dataclass(slots=True)
class Stored:
    """One rollout's responses, for `previous_response_id`, and their items, for `item_reference`."""

    # A response's id gives the id before it, and the input and output items that it added.
    responses: dict[str, tuple[str | None, list[Json]]] = field(default_factory=dict)
    items: dict[str, Json] = field(default_factory=dict)

    def history(self, response_id: str | None) -> list[Json]:
        steps = []
        while response_id is not None:
            if response_id not in self.responses:
                raise Rejected(f"this rollout has no stored response {response_id!r}. Send the history in `input`.")
            response_id, items = self.responses[response_id]
            steps.append(items)
        return [item for items in reversed(steps) for item in items]

    def resolve(self, item: Json) -> Json:
        kind = get(item, "type", str, None)
        if kind != "item_reference" and (kind or "role" in item):  # A reference may be a bare id.
            return item
        if (item_id := get(item, "id", str)) not in self.items:
            raise Rejected(f"this rollout has no stored item {item_id!r}. Send the item itself.")
        return self.items[item_id]


def read_messages(instructions: str, items: list[Json]) -> list[Message]:
    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    media: list[Json] = []  # From tool results. It waits, as nothing may come between one turn's results.
    for item in items:
        kind = get(item, "type", str, "message")
        if kind in ("function_call_output", "custom_tool_call_output"):
            result, more = tool_result(get(item, "call_id", str), _parts(get(item, "output", (str, list))))
            messages.append(result)
            media += more
            continue
        if media:
            messages.append({"role": "user", "content": media})
            media = []
        if kind == "agent_message":  # From one of Codex's agents to another.
            note = {"role": "user", "content": content_of(_parts(get(item, "content", (str, list))))}
            if messages and messages[-1]["role"] == "tool" and isinstance(note["content"], str):
                messages[-1] = with_text_added(messages[-1], note["content"])  # The turn is not over.
            else:
                messages.append(note)
            continue
        if kind == "message" and (role := get(item, "role", str)) != "assistant":
            if role not in ("user", "system", "developer"):
                raise Rejected(f"unknown role {role!r}")
            content = content_of(_parts(get(item, "content", (str, list))))
            messages.append({"role": "user" if role == "user" else "system", "content": content})
            continue
        # One reply is several items: its reasoning, its text and each of its calls.
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        _add_to_reply(messages[-1], kind, item)
    if media:
        messages.append({"role": "user", "content": media})
    return messages


def _add_to_reply(reply: Message, kind: str, item: Json) -> None:
    if kind == "message":
        reply["content"] += "".join(part.get("text", "") for part in _parts(get(item, "content", (str, list))))
    elif kind == "reasoning":
        parts = get(item, "content", list, []) or get(item, "summary", list, [])
        if text := "".join(get(part, "text", str) for part in parts):
            reply["reasoning_content"] = reply.get("reasoning_content", "") + text
    elif kind in ("function_call", "custom_tool_call"):
        if kind == "function_call":
            arguments = get(item, "arguments", str)
        else:
            arguments = to_json({"input": get(item, "input", str)}).decode()
        name = _flat_name(get(item, "namespace", str, None), get(item, "name", str))
        reply.setdefault("tool_calls", []).append(tool_call(get(item, "call_id", str), name, arguments))
    else:
        raise Rejected(f"an input item of type {kind!r} has no form in a chat-completions engine")


def _parts(content: str | list[Json]) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else [_part(part) for part in content]


def _part(part: Json) -> Json:
    kind = get(part, "type", str)
    if kind in ("input_text", "output_text", "text"):
        return text_part(get(part, "text", str))
    if kind in ("refusal", "encrypted_content"):  # The latter is a tool call's argument, which nothing here encrypts.
        return text_part(get(part, kind, str))
    if part.get("file_id") or part.get("file_url"):
        raise Rejected("the proxy stores and fetches no files. Send the data as a data: URL.")
    if kind == "input_image":
        return image_part(get(part, "image_url", str))
    if kind == "input_file":
        return {"type": "file", "file": present(filename=part.get("filename"), file_data=get(part, "file_data", str))}
    raise Rejected(f"content of type {kind!r} has no form in a chat-completions engine")


@dataclass(frozen=True, slots=True)
class Declared:
    """A tool as the agent declared it. The engine knows only flat functions."""

    name: str
    namespace: str | None = None
    free_text: bool = False
    schema: Json = field(default_factory=dict)
    deferred: bool = False


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


def read_tools(tools: list[Json], namespace: str | None = None) -> dict[str, Declared]:
    """By the name that the model sees."""
    declared = {}
    for tool in tools:
        kind = get(tool, "type", str)
        if kind == "namespace":
            declared |= read_tools(get(tool, "tools", list), get(tool, "name", str))
        elif kind in ("function", "custom"):
            name = get(tool, "name", str)
            flat = _flat_name(namespace, name)
            parameters = _FREE_TEXT if kind == "custom" else get(tool, "parameters", dict, None)
            schema = function_tool(flat, get(tool, "description", str, None), parameters)
            declared[flat] = Declared(
                name, namespace, kind == "custom", schema, get(tool, "defer_loading", bool, False)
            )
        elif not kind.startswith(_HOSTED_TOOLS):
            raise Rejected(f"the built-in tool {kind!r} has no schema to show the model. Declare it as a function.")
    return declared


def read_settings(body: Json) -> Json:
    settings = present(
        max_tokens=get(body, "max_output_tokens", int, None),
        reasoning_effort=get(get(body, "reasoning", dict, {}), "effort", str, None),
        **{name: body.get(name) for name in ("temperature", "top_p", "parallel_tool_calls")},
    )
    choice = get(body, "tool_choice", (str, dict), None)
    if isinstance(choice, dict):
        if choice.get("type") not in ("function", "custom"):
            raise Rejected("`tool_choice` must be auto, none, required or one function")
        choice = {"type": "function", "function": {"name": get(choice, "name", str)}}
    settings |= present(tool_choice=choice)
    form = get(get(body, "text", dict, {}), "format", dict, {})
    if form.get("type") == "json_schema":
        schema = {name: value for name, value in form.items() if name != "type"}
        settings["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif form.get("type") == "json_object":
        settings["response_format"] = {"type": "json_object"}
    return settings


class ResponsesExchange(Exchange):
    def __init__(self, body: Json, stored: Stored) -> None:
        super().__init__(body)
        for name in ("background", "conversation", "prompt"):
            if body.get(name):
                raise Rejected(f"`{name}` is not supported. Send the history in `input`, or a previous_response_id.")
        given = get(body, "input", (str, list), [])
        self._input = [{"role": "user", "content": given}] if isinstance(given, str) else [*map(stored.resolve, given)]
        self._previous = get(body, "previous_response_id", str, None)
        self._stored = stored if get(body, "store", bool, True) else None
        items, tools = [], [*get(body, "tools", list, [])]
        for item in stored.history(self._previous) + self._input:
            if item.get("type") == "additional_tools":
                tools += get(item, "tools", list)
            else:
                items.append(item)
        self._tools = read_tools(tools)
        messages = read_messages(get(body, "instructions", str, ""), items)
        # The search that would load deferred tools is left out, so an agent that asked for it gets them at once.
        searches = any(tool["type"].startswith("tool_search") for tool in tools)
        shown = [tool.schema for tool in self._tools.values() if searches or not tool.deferred]
        self.call = AgentCall(messages, shown, read_settings(body))
        self._head = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "error": None,
            "incomplete_details": None,
            "tools": body.get("tools") or [],
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
            **{name: body.get(name) for name in ("instructions", "metadata", "previous_response_id")},
        }
        self._output: list[Json] = []
        self._open: Json | None = None  # The message or reasoning item being streamed.
        self._pieces: list[str] = []  # Its text so far.
        self._sequence = -1

    def whole(self, answer: Completion) -> Json:
        if reasoning := answer.reasoning:
            self._output.append(_filled(_new_item("reasoning"), reasoning))
        text, calls = answer.text, self._call_items(answer)
        if text or not calls:
            self._output.append(_filled(_new_item("message"), text))
        self._output += calls
        return self._finish(answer)

    def begin(self) -> bytes:
        response = self._head | {"status": "in_progress", "output": []}
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def keepalive(self) -> bytes:
        return self._event("in_progress", response=self._head | {"status": "in_progress", "output": [], "tools": []})

    def delta(self, reasoning: str, text: str) -> bytes:
        events = b""
        for kind, piece in (("reasoning", reasoning), ("message", text)):
            if piece:
                if self._open is None or self._open["type"] != kind:
                    events += self._start(kind)
                self._pieces.append(piece)
                events += self._text_event("delta", delta=piece)
        return events

    def end(self, answer: Completion) -> bytes:
        calls = self._call_items(answer)
        events = b"" if calls or answer.text else self._start("message")
        events += self._close()
        for item in calls:
            key = "input" if "input" in item else "arguments"
            name = f"{item['type']}_{key}"
            where = {"item_id": item["id"], "output_index": len(self._output)}
            events += self._added(item | {key: "", "status": "in_progress"})
            events += self._event(f"{name}.delta", **where, delta=item[key])
            events += self._event(f"{name}.done", **where, **{"name": item["name"], key: item[key]})
            events += self._done(item)
        response = self._finish(answer)
        return events + self._event(response["status"], response=response)

    def abort(self, error: Rejected) -> bytes:
        detail = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        response = self._head | {"status": "failed", "output": self._output, "error": detail}
        # The SDKs raise only on an event with a top-level `error`.
        return self._event("failed", response=response, **openai_error(error))

    def _finish(self, answer: Completion) -> Json:
        if self._stored is not None and not answer.refused:
            self._stored.responses[self._head["id"]] = (self._previous, self._input + self._output)
            self._stored.items.update((item["id"], item) for item in self._output)
        usage = {
            "input_tokens": answer.input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": answer.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answer.input_tokens + answer.output_tokens,
        }
        response = self._head | {"status": "completed", "output": self._output, "usage": usage}
        if reason := _INCOMPLETE.get(answer.finish_reason or "stop"):
            response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        return response

    def _call_items(self, answer: Completion) -> list[Json]:
        items = []
        for call in answer.tool_calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            tool = self._tools.get(name) or Declared(name)
            item = present(call_id=call["id"], name=tool.name, namespace=tool.namespace, status="completed")
            if tool.free_text:
                text = arguments_of(call).get("input")
                text = text if isinstance(text, str) else arguments
                items.append(item | {"type": "custom_tool_call", "id": new_id("ctc_"), "input": text})
            else:
                items.append(item | {"type": "function_call", "id": new_id("fc_"), "arguments": arguments})
        return items

    def _start(self, kind: str) -> bytes:
        events = self._close()
        self._open = item = _new_item(kind)
        return events + self._added(item) + self._part_event("added", _filled(item, ""))

    def _close(self) -> bytes:
        if self._open is None:
            return b""
        text = "".join(self._pieces)
        item = _filled(self._open, text)
        events = self._text_event("done", text=text) + self._part_event("done", item) + self._done(item)
        self._open, self._pieces = None, []
        return events

    def _added(self, item: Json) -> bytes:
        return self._event("output_item.added", output_index=len(self._output), item=item)

    def _done(self, item: Json) -> bytes:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _part_event(self, stage: str, item: Json) -> bytes:
        return self._event(f"content_part.{stage}", **self._place(item), part=item["content"][0])

    def _text_event(self, stage: str, **fields: str) -> bytes:
        assert self._open is not None
        if self._open["type"] == "reasoning":
            return self._event(f"reasoning_text.{stage}", **self._place(self._open), **fields)
        return self._event(f"output_text.{stage}", **self._place(self._open), **fields, logprobs=[])

    def _place(self, item: Json) -> Json:
        return {"item_id": item["id"], "output_index": len(self._output), "content_index": 0}

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        self._sequence += 1
        return sse({"type": f"response.{kind}", "sequence_number": self._sequence, **fields})


def _new_item(kind: str) -> Json:
    own = {"id": new_id("rs_"), "summary": []} if kind == "reasoning" else {"id": new_id("msg_"), "role": "assistant"}
    return {"type": kind, "status": "in_progress", "content": [], **own}


def _filled(item: Json, text: str) -> Json:
    part = {"type": "reasoning_text"} if item["type"] == "reasoning" else {"type": "output_text", "annotations": []}
    return item | {"status": "completed", "content": [part | {"text": text}]}
