"""A model's answer, and its two forms at a chat endpoint: one reply, or a stream of chunks."""

import time
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any

import msgspec
from msgspec import Struct

from ..protocol.arrays import Arrays
from ..protocol.codec import DecodeError, from_json, to_json
from ..protocol.tokens import VersionSpan
from ..protocol.trace import Message
from .faults import ModelFailure
from .messages import reasoning_of, text_of

Chunk = dict[str, Any]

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

    def with_message(self, message: Message) -> "Completion":
        counts = self.input_tokens, self.output_tokens
        return Completion(message, self.finish_reason, *counts, self.refused, self.tokens, self.versions)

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
    if not isinstance(tidy.setdefault("content", None if calls else ""), str | list | None):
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


def chunks_of(completion: Completion, model: str) -> list[Chunk]:
    head = {"id": f"chatcmpl-{token_hex(8)}", "object": "chat.completion.chunk", "created": int(time.time())}
    head["model"] = model
    delta = dict(completion.message)
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
    return [
        {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": completion.finish_reason or "stop"}]},
        {**head, "choices": [], "usage": completion.usage},
    ]


@dataclass(slots=True)
class _StreamedCall:
    index: Any
    id: Any = None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)  # Such as Gemini's `extra_content`, which it wants back.


class Assembler:
    """Builds the completion that a stream spells out."""

    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self.pieces = 0  # Chunks that added to the answer. Engines send about one for each token.
        self._texts: dict[str, list[str]] = {}
        self._fields: dict[str, Any] = {}
        self._calls: list[_StreamedCall] = []
        self._usage: TokenCounts | None = None

    def add(self, chunk: Chunk) -> None:
        try:
            if usage := chunk.get("usage"):
                self._usage = msgspec.convert(usage, TokenCounts)
            for choice in (chunk.get("choices") or ())[:1]:
                self._add_delta(choice.get("delta") or {})
                if reason := choice.get("finish_reason"):
                    check_finished(reason, self.pieces)
                    self.finish_reason = str(reason)
        except (AttributeError, TypeError, KeyError, msgspec.ValidationError):
            raise DecodeError("it is not a chat completion chunk") from None

    def completion(self) -> Completion:
        message = {**self._fields, **{name: "".join(parts) for name, parts in self._texts.items()}}
        message["tool_calls"] = [
            {**call.fields, "id": call.id, "function": {"name": call.name, "arguments": "".join(call.arguments)}}
            for call in self._calls
        ]
        return completion_of(message, self.finish_reason, self._usage)

    def _add_delta(self, delta: dict[str, Any]) -> None:
        self.pieces += any(value for name, value in delta.items() if name != "role")
        for name, value in delta.items():
            if name == "tool_calls":
                for part in value or ():
                    self._add_call(part)
            elif isinstance(value, str):
                self._texts.setdefault(name, []).append(value)
            elif isinstance(value, list):
                self._fields.setdefault(name, []).extend(value)

    def _add_call(self, part: dict[str, Any]) -> None:
        function = part.get("function") or {}
        if (call := self._call_continued(part.get("index"), part.get("id"), function)) is None:
            self._calls.append(call := _StreamedCall(part.get("index")))
        call.id = call.id or part.get("id")
        if (name := function.get("name")) and name != call.name:
            call.name += name
        call.arguments.append(msgspec.convert(function.get("arguments") or "", str))
        call.fields |= {key: value for key, value in part.items() if value and key not in ("id", "index", "function")}

    def _call_continued(self, index: Any, call_id: Any, function: dict[str, Any]) -> _StreamedCall | None:
        """The call that a part adds to, or None if it opens one. Some servers give all calls one index, or none."""
        calls = [call for call in self._calls if index is None or call.index == index]
        if not calls:
            return None
        call = next((call for call in reversed(calls) if call_id and call.id == call_id), calls[-1])
        if not function.get("name"):  # Some servers make up a new id for every part.
            return call
        if call_id and call.id and call_id != call.id:
            return None
        return None if not call_id and function.get("arguments") and is_json_object("".join(call.arguments)) else call
