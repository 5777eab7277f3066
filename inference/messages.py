"""Reading and comparing chat messages."""

from typing import Any

from ..protocol.codec import DecodeError, from_json
from ..protocol.trace import Message

_TEXT_PARTS = ("text", "input_text", "output_text")
_THINKING_PARTS = ("thinking", "reasoning")


def text_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content if _kind(part) in _TEXT_PARTS)
    return content if isinstance(content, str) else ""


def media_of(message: Message) -> list[Any]:
    content = message.get("content")
    if not isinstance(content, list):
        return []
    return [part for part in content if _kind(part) not in (*_TEXT_PARTS, *_THINKING_PARTS)]


def reasoning_of(message: Message) -> str:
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return reasoning if isinstance(reasoning, str) else ""


def snapshot(value: Any) -> Any:
    """A copy that later edits do not reach. Strings are shared."""
    if isinstance(value, dict):
        return {key: item if type(item) is str else snapshot(item) for key, item in value.items()}
    if isinstance(value, list):
        return [snapshot(item) for item in value]
    return value


def same_message(kept: Message, sent: Message) -> bool:
    """Whether `sent` is `kept` after a trip through an agent's own types, as opposed to a rewrite."""
    if kept == sent:
        return True
    role = kept.get("role")
    if role != sent.get("role") or media_of(kept) != media_of(sent):
        return False
    if role != "assistant":
        return text_of(kept) == text_of(sent) and kept.get("tool_call_id") == sent.get("tool_call_id")
    reasoning = reasoning_of(sent).strip()
    return (
        text_of(kept).strip() == text_of(sent).strip()
        and (not reasoning or reasoning == reasoning_of(kept).strip())
        and _calls_of(kept) == _calls_of(sent)
    )


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _calls_of(message: Message) -> list[Any]:
    """Without their ids, which agents make anew."""
    calls = message.get("tool_calls")
    return [meaning_of(call) for call in calls] if isinstance(calls, list) else []


def meaning_of(call: Any) -> Any:
    """A tool call's name and parsed arguments."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return call
    arguments = function.get("arguments") or {}
    try:
        return function.get("name"), from_json(arguments) if isinstance(arguments, str) else arguments
    except DecodeError:
        return function.get("name"), arguments
