"""A model's answer, and how a chat endpoint's reply is read into one."""

from dataclasses import dataclass, field
from secrets import token_hex
from types import NoneType
from typing import Any

from msgspec import Struct

from ..protocol.arrays import Arrays
from ..protocol.codec import DecodeError, from_json, prepare_from_json, to_json
from ..protocol.tokens import VersionSpan
from ..protocol.trace import Message
from .faults import ModelFailure
from .messages import reasoning_of, text_of

ABORT = "abort"
_ABORTS = (ABORT, "aborted")
_BREAKDOWNS = ("error", "insufficient_system_resource")  # The second is DeepSeek's.
_CUTS = ("repetition", "model_length", "max_tokens")  # vLLM's for a loop, and other servers' words for "length".


@dataclass(slots=True)
class Sampled:
    """A call's tokens, packed as in a trace."""

    prompt_ids: bytes
    token_ids: bytes
    logprobs: bytes
    arrays: Arrays = field(default_factory=dict)  # Without the positions that the turn before it has.


@dataclass(slots=True)
class Completion:
    message: Message
    finish_reason: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    refused: str | None = None  # The stop condition, if the call was not made or did not fit.
    tokens: Sampled | str | None = None  # Or why the engine gave none.
    versions: list[VersionSpan] = field(default_factory=list)  # Over the sampled tokens, where known.

    @property
    def text(self) -> str:
        return text_of(self.message)

    @property
    def reasoning(self) -> str:
        return reasoning_of(self.message)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return [call for call in self.message.get("tool_calls") or () if "function" in call]

    @property
    def usage(self) -> dict[str, int]:
        """The token counts, as Chat Completions reports them."""
        total = self.input_tokens + self.output_tokens
        return {"prompt_tokens": self.input_tokens, "completion_tokens": self.output_tokens, "total_tokens": total}


class TokenCounts(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _ChatChoice(Struct):
    message: dict[str, Any]
    finish_reason: str | None = None


class _ChatReply(Struct):
    choices: list[_ChatChoice]
    usage: TokenCounts | None = None
    metadata: Any = None  # SGLang


prepare_from_json(_ChatReply)


def read_completion(body: bytes) -> Completion:
    reply = from_json(body, _ChatReply)
    if not reply.choices:
        raise DecodeError("it has no choices")
    choice = reply.choices[0]
    completion = completion_of(choice.message, choice.finish_reason, reply.usage)
    if reply.metadata:
        completion.versions = reported_versions(None, reply.metadata, completion.output_tokens)
    return completion


def reported_versions(spans: Any, metadata: Any, length: int) -> list[VersionSpan]:
    """The versions in vLLM's `weight_versions` or SGLang's `metadata`. Their labels are text, "default" until set."""
    if not spans and isinstance(metadata, dict):
        spans = metadata.get("weight_versions") or [
            {"version": metadata.get("weight_version"), "start": 0, "end": length}
        ]
    try:
        found = [(int(span["start"]), int(span["end"]), str(span["version"])) for span in spans or ()]
    except (KeyError, TypeError, ValueError):
        return []
    return sorted((start, end, int(label)) for start, end, label in found if label.isdecimal() and len(label) < 19)


def label_tokens(reported: list[VersionSpan], in_force: int | None, length: int) -> list[VersionSpan]:
    """A version for each sampled token: the engine's own, or else the one in force when the call began."""
    spans: list[VersionSpan] = []
    done = 0
    for start, end, version in [*reported, (length, length, -1)]:
        start, end = min(max(start, done), length), min(end, length)
        if start > done and in_force is not None:
            spans.append((done, start, in_force))
        if end > start:
            spans.append((start, end, version))
        done = max(start, end)
    if not length and (version := reported[0][2] if reported else in_force) is not None:
        spans.append((0, 0, version))  # An endpoint that counts no tokens still gave a turn.
    return spans


def completion_of(message: Message, finish_reason: str | None, usage: TokenCounts | None) -> Completion:
    check_finished(finish_reason, usage and usage.completion_tokens)
    finish_reason = "length" if finish_reason in _CUTS else finish_reason
    # Engines pad a message with empty fields that other engines refuse when they come back.
    tidy = {name: value for name, value in message.items() if value}
    tidy["role"] = "assistant"
    if calls := tidy.get("tool_calls"):
        if not isinstance(calls, list):
            raise DecodeError("its tool calls are not a list")
        tidy["tool_calls"] = [_tidy_call(call) for call in calls]
    if not isinstance(tidy.setdefault("content", None if calls else ""), (str, list, NoneType)):
        raise DecodeError("its content is not text")
    if usage is None:
        return Completion(tidy, finish_reason)
    return Completion(tidy, finish_reason, usage.prompt_tokens or 0, usage.completion_tokens or 0)


class Unfinished(ModelFailure):
    """The engine ended a call early, as it does to load new weights. Half an answer must not be scored."""

    def __init__(self, finish_reason: str, tokens: int) -> None:
        cause = f"the engine ended the call early, with {finish_reason!r}"
        super().__init__(cause, "model_unavailable", retryable=True, outage=is_abort(finish_reason))
        self.tokens = tokens  # Sampled, and now lost.


def is_abort(finish_reason: str | None) -> bool:
    return finish_reason in _ABORTS


def check_finished(finish_reason: str | None, tokens: int | None = None) -> None:
    if finish_reason in _ABORTS or finish_reason in _BREAKDOWNS:
        raise Unfinished(str(finish_reason), tokens or 0)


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


def is_json_object(arguments: Any) -> bool:
    try:
        return isinstance(from_json(arguments) if isinstance(arguments, str) else arguments, dict)
    except DecodeError:
        return False
