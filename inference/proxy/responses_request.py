"""An OpenAI Responses request, as a chat call."""

from dataclasses import dataclass, field

from ...protocol.codec import to_json
from ...protocol.trace import Message
from .api import Json, Rejected, content_of, function_tool, get, image_part, present, text_part, tool_call, tool_result

# OpenAI's servers run these. An agent works without them, so they are left out rather than refused.
_HOSTED_TOOLS = ("web_search", "file_search", "code_interpreter", "image_generation", "tool_search")

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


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
    if kind == "refusal":
        return text_part(get(part, "refusal", str))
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


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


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
            declared[flat] = Declared(name, namespace, kind == "custom", schema)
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
