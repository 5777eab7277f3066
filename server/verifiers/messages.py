"""Messages and tool schemas, between OpenAI's chat format and the stricter, flatter one of stock traces."""

from typing import Any

from ...inference.messages import reasoning_of, text_of
from ...protocol.codec import to_json
from ...protocol.trace import Message
from .wire import Record


def stock_message(message: Message) -> Record:
    """Holds only the keys that every release knows, since 0.2 rejects any other."""
    role, content = message.get("role"), message.get("content")
    if role == "assistant":
        return {
            "role": role,
            "content": None if content is None else text_of(message),
            "reasoning_content": reasoning_of(message) or None,
            "tool_calls": [_stock_call(call) for call in message.get("tool_calls") or ()] or None,
        }
    content = [_stock_part(part) for part in content] if isinstance(content, list) else text_of(message)
    if role == "tool":
        call_id = str(message.get("tool_call_id") or "")
        return {"role": role, "tool_call_id": call_id, "content": content, "name": message.get("name")}
    return {"role": "system" if role in ("system", "developer") else "user", "content": content}


def native_message(message: Record) -> Message:
    native = {"role": message["role"], "content": message.get("content")}
    native |= {key: message[key] for key in ("reasoning_content", "tool_call_id", "name") if message.get(key)}
    if calls := message.get("tool_calls"):
        native["tool_calls"] = [
            {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
            for call in calls
        ]
    return native


def stock_tool(schema: Record) -> Record:
    function = schema.get("function", schema)
    return {
        "name": function.get("name", ""),
        "description": function.get("description") or "",
        "parameters": function.get("parameters") or {},
    }


def native_tool(tool: Record) -> Record:
    return {"type": "function", "function": stock_tool(tool)}


def _stock_call(call: Record) -> Record:
    function = call.get("function") or call.get("custom") or call
    arguments = function.get("arguments", function.get("input", ""))
    return {
        "id": str(call.get("id") or ""),
        "name": str(function.get("name") or ""),
        "arguments": arguments if isinstance(arguments, str) else to_json(arguments).decode(),
    }


def _stock_part(part: Any) -> Record:
    if not isinstance(part, dict):
        return {"type": "text", "text": str(part)}
    if part.get("type") == "image_url":
        image = part.get("image_url")
        return {"type": "image_url", "image_url": {"url": str(image.get("url") if isinstance(image, dict) else image)}}
    # Audio and files have no stock form, so their type marks the place.
    return {"type": "text", "text": str(part.get("text", f"[{part.get('type')}]"))}
