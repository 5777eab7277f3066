"""Changes to a chat request that an endpoint has refused, so that it can be sent again."""

from typing import Any

from ..protocol.overflow import ContextOverflow
from ..protocol.trace import Message
from .call import LENGTH_LIMITS
from .completion import is_json_object
from .faults import ModelFailure

MAX_REPAIRS = 6  # Of one request.

Body = dict[str, Any]


def repaired(body: Body, fault: Exception) -> Body | None:
    """The request to send instead, or None if no change would help."""
    if isinstance(fault, ContextOverflow):
        check_limit_is_positive(body, fault)
        limit, room = length_limit(body), fault.room()
        if limit is None or (room is not None and room < 1):
            return None
        # With no limit, an engine samples until its window is full.
        return with_length_limit(body, room if room is not None and room < limit else None)
    # llama.cpp answers 500 to a history that it cannot parse.
    if not isinstance(fault, ModelFailure) or fault.outage or fault.code not in ("model_rejected", "model_unavailable"):
        return None
    if "max_tokens" in body and "Use 'max_completion_tokens'" in str(fault):  # OpenAI's reasoning models
        return {LENGTH_LIMITS[0] if name == "max_tokens" else name: value for name, value in body.items()}
    messages = with_object_arguments(body["messages"])
    return None if messages == body["messages"] else {**body, "messages": messages}


def check_limit_is_positive(body: Body, overflow: ContextOverflow) -> None:
    """vLLM has the same words for a limit under 1 as for a prompt that leaves no room."""
    if any(isinstance(body.get(name), int) and body[name] < 1 for name in LENGTH_LIMITS):
        raise ModelFailure(f"{overflow}. Give a length limit of 1 or more, or none", "model_rejected") from None


def length_limit(body: Body) -> int | None:
    return next((body[name] for name in LENGTH_LIMITS if isinstance(body.get(name), int) and body[name] > 0), None)


def with_length_limit(body: Body, limit: int | None) -> Body:
    """The limit keeps the name that it had."""
    rest = {name: value for name, value in body.items() if name not in LENGTH_LIMITS}
    return rest if limit is None else rest | {name: limit for name in LENGTH_LIMITS if name in body}


def with_object_arguments(messages: list[Message]) -> list[Message]:
    """Tool arguments that are no JSON object become `{}`, as in vLLM. The tool's error still names the mistake."""
    return [
        {**message, "tool_calls": list(map(_with_object, calls))}
        if isinstance(calls := message.get("tool_calls"), list)
        else message
        for message in messages
    ]


def _with_object(call: Any) -> Any:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or is_json_object(function.get("arguments")):
        return call
    return {**call, "function": {**function, "arguments": "{}"}}
