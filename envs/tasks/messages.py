"""Reads a task's prompt as chat messages, in the forms in which datasets store them."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from ...protocol.trace import Message

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **{role: role for role in ("system", "developer", "tool")},
}
_OPENS_AN_OBJECT = re.compile(r"\s*\[?\s*\{")
_OPENS_A_MESSAGE = re.compile(r"""\s*\[\s*\{\s*["'“‘](role|content|from)["'”’]\s*:""")
# numpy prints an array without commas, and pandas writes that to CSV. A line break inside a string would be escaped.
_ARRAY_GAP = re.compile(r"\}\n\s*\{")


def parse_literal(text: str) -> Any:
    """The value of JSON or of a Python literal, which is how pandas writes a list to CSV. Other text stays."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # Of escapes such as LaTeX's \sqrt.
            return ast.literal_eval(_ARRAY_GAP.sub("}, {", text.strip()))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text


def read_prompt(value: Any) -> Any:
    """Messages in the OpenAI format, if the value holds messages, and otherwise the value. Raises ValueError."""
    if isinstance(stored := _decoded(value), str):
        return value
    if isinstance(stored, Mapping) and len(stored) == 1:
        stored = stored.get("messages") or stored.get("conversations")
    items: list[Any] = [_decoded(item) for item in stored] if isinstance(stored, (list, tuple)) else [stored]
    if items and all(map(_is_message, items)):
        return [_standard(item) for item in items]
    if isinstance(value, list):
        for number, item in enumerate(items, 1):
            if isinstance(item, Mapping) and not _is_message(item):
                raise ValueError(f"message {number} needs `role` and `content`, or `from` and `value`: {item!r:.80}")
    return value


def looks_like_messages(text: str) -> bool:
    return bool(_OPENS_A_MESSAGE.match(text))


def without_final_reply(messages: list[Message]) -> list[Message]:
    """A conversation up to its last message that is not the assistant's."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return messages[:end]


def _decoded(value: Any) -> Any:
    return parse_literal(value) if isinstance(value, str) and _OPENS_AN_OBJECT.match(value) else value


def _is_message(item: Any) -> bool:
    if not isinstance(item, Mapping):
        return False
    if isinstance(item.get("role"), str):
        return "content" in item or "tool_calls" in item
    return isinstance(item.get("from"), str) and isinstance(item.get("value"), str)


def _standard(item: Mapping[str, Any]) -> Message:
    if not isinstance(item.get("role"), str):  # ShareGPT.
        if (role := _ROLES.get(item["from"].strip().lower())) is None:
            raise ValueError(f"a message is from {item['from']!r:.40}, which is no role. Use system, human or gpt.")
        return {"role": role, "content": item["value"]}
    # Parquet gives every message, and every part, the keys of all the others, as nulls. Engines refuse those.
    message = {key: value for key, value in item.items() if value is not None or key == "content"}
    message["role"] = _ROLES.get(item["role"].strip().lower(), item["role"])
    if isinstance(parts := message.get("content"), list):
        message["content"] = [
            {key: value for key, value in part.items() if value is not None} if isinstance(part, Mapping) else part
            for part in parts
        ]
    return message
