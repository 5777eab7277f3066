"""Between a completion and a stream of `chat.completion.chunk` objects, both ways."""

import time
from secrets import token_hex
from typing import Any

import msgspec

from ..protocol.codec import DecodeError
from .completion import Completion, TokenCounts, check_finished, completion_of

Chunk = dict[str, Any]


def chunks_of(completion: Completion, model: str) -> list[Chunk]:
    head = {"id": f"chatcmpl-{token_hex(8)}", "object": "chat.completion.chunk", "created": int(time.time())}
    head["model"] = model
    delta = dict(completion.message)
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
    usage = {
        "prompt_tokens": completion.input_tokens,
        "completion_tokens": completion.output_tokens,
        "total_tokens": completion.input_tokens + completion.output_tokens,
    }
    return [
        {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": completion.finish_reason or "stop"}]},
        {**head, "choices": [], "usage": usage},
    ]


class Assembler:
    """Builds the completion that a stream spells out."""

    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self._texts: dict[str, list[str]] = {}
        self._fields: dict[str, Any] = {}
        self._calls: dict[Any, dict[str, Any]] = {}
        self._usage: TokenCounts | None = None

    def add(self, chunk: Chunk) -> None:
        try:
            if usage := chunk.get("usage"):
                self._usage = msgspec.convert(usage, TokenCounts)
            for choice in (chunk.get("choices") or ())[:1]:
                self._add_delta(choice.get("delta") or {})
                if reason := choice.get("finish_reason"):
                    check_finished(reason)
                    self.finish_reason = str(reason)
        except (AttributeError, TypeError, KeyError, msgspec.ValidationError):
            raise DecodeError("it is not a chat completion chunk") from None

    def completion(self) -> Completion:
        message = {**self._fields, **{name: "".join(parts) for name, parts in self._texts.items()}}
        message["tool_calls"] = [
            {"id": call["id"], "function": {"name": call["name"], "arguments": "".join(call["arguments"])}}
            for call in self._calls.values()
        ]
        return completion_of(message, self.finish_reason, self._usage)

    def _add_delta(self, delta: dict[str, Any]) -> None:
        for name, value in delta.items():
            if name == "tool_calls":
                for part in value or ():
                    self._add_call(part)
            elif isinstance(value, str):
                self._texts.setdefault(name, []).append(value)
            elif isinstance(value, list):
                self._fields.setdefault(name, []).extend(value)

    def _add_call(self, part: dict[str, Any]) -> None:
        key = part.get("index")
        if key is None:  # Some servers number nothing: an id opens a call, and the rest belongs to the last one.
            key = part.get("id") or next(reversed(self._calls), 0)
        call = self._calls.setdefault(key, {"id": None, "name": "", "arguments": []})
        function = part.get("function") or {}
        call["id"] = call["id"] or part.get("id")
        if (name := function.get("name")) and name != call["name"]:
            call["name"] += name
        call["arguments"].append(msgspec.convert(function.get("arguments") or "", str))
