"""The answer that a chat endpoint's stream of chunks spells out."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import msgspec
from msgspec import Struct

from ..protocol.codec import DecodeError, from_json
from ..protocol.trace import Message
from .completion import Completion, TokenCounts, check_finished, completion_of, is_json_object


class _Choice(Struct):
    delta: dict[str, Any] | tuple[()] | None = None  # PHP and Lua write an empty object as [].
    finish_reason: Any = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: TokenCounts | None = None
    error: Any = None
    object: Any = None


@dataclass(slots=True)
class _StreamedCall:
    index: Any
    id: Any = None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)  # Such as Gemini's `extra_content`, which it wants back.


class Assembler:
    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self.pieces = 0  # Chunks that added to the answer. Engines send about one for each token.
        self._values: dict[str, list[Any]] = defaultdict(list)  # Of each field of the deltas: texts, or lists.
        self._read: dict[str, int] = {}  # How many of each `take_unread` has given.
        self._calls: list[_StreamedCall] = []
        self._usage: TokenCounts | None = None

    def add(self, data: bytes) -> None:
        """Take the JSON of one chunk. Raises DecodeError for anything else, such as an engine's error."""
        chunk = from_json(data, _Chunk)
        if chunk.error or chunk.object == "error":
            raise DecodeError("it is an error")
        if chunk.usage and chunk.usage != TokenCounts():
            self._usage = chunk.usage
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if delta := choice.delta:
            delta.pop("role", None)
            self.pieces += any(delta.values())
            for name, value in delta.items():
                if name == "tool_calls":
                    self._add_calls(value or ())
                elif value and isinstance(value, (str, list)):
                    self._values[name].append(value)
        if choice.finish_reason:
            check_finished(choice.finish_reason, self.pieces)
            self.finish_reason = str(choice.finish_reason)

    def take_unread(self) -> Message:
        """One delta for all that came since the last call, without the tool calls."""
        unread = {}
        for name, values in self._values.items():
            unread[name] = _joined(values[self._read.get(name, 0) :])
            self._read[name] = len(values)
        return unread

    def completion(self) -> Completion:
        message: Message = {name: _joined(values) for name, values in self._values.items()}
        message["tool_calls"] = [
            {**call.fields, "id": call.id, "function": {"name": call.name, "arguments": "".join(call.arguments)}}
            for call in self._calls
        ]
        return completion_of(message, self.finish_reason, self._usage)

    def _add_calls(self, parts: Any) -> None:
        try:
            for part in parts:
                self._add_call(part)
        except (AttributeError, TypeError, msgspec.ValidationError):
            raise DecodeError("it is not a chat completion chunk") from None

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


def _joined(values: list[Any]) -> str | list[Any]:
    """Texts as one text. If any value is a list, all become one list of content parts."""
    if list not in map(type, values):
        return "".join(values)
    lists = (value if isinstance(value, list) else [{"type": "text", "text": value}] for value in values)
    return list(chain.from_iterable(lists))
