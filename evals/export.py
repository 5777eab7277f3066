"""Conversations in the chat format that TRL's SFT trainer loads with `datasets`."""

import json
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..protocol.codec import DecodeError, from_json, to_json
from ..protocol.trace import Message, Trace
from ..system.files import replacing

Example = dict[str, Any]

MAX_LEADING = 256
LONG_LINE = 1_000_000  # Bytes. pyarrow 27 cannot parse a longer one, so `datasets` then fails on the whole file.
_HUGE_NUMBER = re.compile(r"\d{19}")  # `datasets` cannot read an integer past 64 bits.
_SURROGATE = re.compile("[\ud800-\udfff]")


def examples_of(trace: Trace) -> Iterator[Example]:
    """A scored rollout's main conversation, or that of each trained chat if chats have names."""
    players = {name: chat.conversation for name, chat in trace.chats.items() if chat.trained}
    conversations = trace.conversations()
    for name, index in (players or {"": 0}).items():
        reward = trace.reward_of(name)
        if reward is None or index is None or not any(each.get("role") == "assistant" for each in conversations[index]):
            continue
        example: Example = {"messages": list(map(_message, conversations[index]))}
        if index == 0 and trace.tools:
            example["tools"] = trace.tools
        yield example | {"reward": float(reward), "env": trace.env, "id": f"{trace.id}/{name}" if name else trace.id}


def write_examples(examples: Iterable[Example], path: Path) -> int:
    """Returns how many there were.

    `datasets` infers its columns from a file's first 10 MB, and fails at a later line that has a new key. So the first
    example with each new kind of message or tool moves to the top.
    """
    count, leading, long, kinds = 0, 0, 0, set[object]()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file, tempfile.TemporaryFile(dir=path.parent) as rest:
        for example in examples:
            new = {frozenset(message) for message in example["messages"]} - kinds
            if leading < MAX_LEADING:
                new |= set(map(to_json, example.get("tools", ()))) - kinds
            kinds |= new
            count, leading = count + 1, leading + bool(new)
            line = _SURROGATE.sub("\ufffd", json.dumps(example, ensure_ascii=False)).encode() + b"\n"
            long += len(line) > LONG_LINE
            (file if new else rest).write(line)
        rest.seek(0)
        shutil.copyfileobj(rest, file)
    if long:
        fix = "If `datasets` fails with CAPACITY, run: pip install 'pyarrow<27'"
        warnings.warn(f"{long:,} of the lines have over {LONG_LINE:,} bytes. {fix}", stacklevel=2)
    return count


def _message(message: Message) -> Message:
    content = message.get("content") or ""
    result: Message = {"role": message.get("role"), "content": content}
    if isinstance(content, list):
        parts = [part if isinstance(part, dict) else {"type": "text", "text": str(part)} for part in content]
        if all(isinstance(part.get("text"), str) for part in parts):
            result["content"] = "".join(part["text"] for part in parts)
        else:
            # If only the type of `content` differed between messages, `datasets` would read the text "42" as a number.
            result["multimodal"] = True
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        result["reasoning_content"] = reasoning
    if calls := message.get("tool_calls"):
        result["tool_calls"] = list(map(_tool_call, calls))
    return result | {key: message[key] for key in ("tool_call_id", "name") if message.get(key)}


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """Chat templates take the arguments as an object. Those that are not one stay as the model wrote them."""
    function = call.get("function") or {}
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str) and not _HUGE_NUMBER.search(re.sub(r'"(?:[^"\\]|\\.)*"|\.\d+', "", arguments)):
        with suppress(DecodeError):
            arguments = from_json(to_json(from_json(arguments, dict)))  # The round trip takes NaN out.
    return {
        "id": call.get("id"),
        "type": "function",
        "function": {"name": function.get("name"), "arguments": arguments},
    }
