"""A model's answer, and how it is read from a chat endpoint."""

from dataclasses import dataclass
from secrets import token_hex
from typing import Any

from msgspec import Struct

from ..protocol.codec import DecodeError, from_json, to_json
from ..protocol.trace import Message
from .faults import ModelFailure


@dataclass(slots=True)
class Sampled:
    """A call's tokens, packed as in a trace."""

    prompt_ids: bytes
    token_ids: bytes
    logprobs: bytes


@dataclass(slots=True)
class Completion:
    message: Message
    finish_reason: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    refused: str | None = None  # The stop condition, if the call was not made or did not fit.
    tokens: Sampled | str | None = None  # Or why the engine gave none.


class TokenCounts(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Choice(Struct):
    message: dict[str, Any]
    finish_reason: str | None = None


class _Reply(Struct):
    choices: list[_Choice]
    usage: TokenCounts | None = None


def read_completion(body: bytes) -> Completion:
    reply = from_json(body, _Reply)
    if not reply.choices:
        raise DecodeError("it has no choices")
    choice = reply.choices[0]
    return completion_of(choice.message, choice.finish_reason, reply.usage)


def completion_of(message: Message, finish_reason: str | None, usage: TokenCounts | None) -> Completion:
    check_finished(finish_reason)
    # Engines pad a message with empty fields that other engines refuse when they come back.
    tidy = {name: value for name, value in message.items() if value}
    tidy["role"] = "assistant"
    if calls := tidy.get("tool_calls"):
        if not isinstance(calls, list):
            raise DecodeError("its tool calls are not a list")
        tidy["tool_calls"] = [_tidy_call(call) for call in calls]
    if not isinstance(tidy.setdefault("content", None if calls else ""), str | list | None):
        raise DecodeError("its content is not text")
    if usage is None:
        return Completion(tidy, finish_reason)
    return Completion(tidy, finish_reason, usage.prompt_tokens or 0, usage.completion_tokens or 0)


def check_finished(finish_reason: str | None) -> None:
    """An engine aborts calls when it loads new weights. Half an answer must not be scored as the model's."""
    if finish_reason in ("abort", "error"):
        raise ModelFailure(
            f"the engine ended the call early, with {finish_reason!r}", "model_unavailable", retryable=True
        )


def refusal(stop_condition: str) -> Completion:
    return Completion({"role": "assistant", "content": ""}, "stop", refused=stop_condition)


def _tidy_call(call: Any) -> dict[str, Any]:
    if not isinstance(call, dict):
        raise DecodeError("a tool call is not an object")
    function = call.get("function")
    if not isinstance(function, dict):
        if call.get("type") in (None, "function"):
            raise DecodeError("a tool call has no function")
        return call
    arguments = function.get("arguments")
    if not isinstance(arguments, str):
        arguments = to_json({} if arguments is None else arguments).decode()
    return {
        **{name: value for name, value in call.items() if value is not None and name != "index"},
        "id": call.get("id") or f"call_{token_hex(8)}",
        "type": "function",
        "function": {"name": str(function.get("name") or ""), "arguments": arguments},
    }
