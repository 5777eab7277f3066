"""A prompt's ids, built on the turn before it.

A template may rewrite history, so something must be rendered to learn what it does. To keep a long conversation
cheap, that is a window: the messages before the first reply, and the last few. The whole conversation is rendered
to check the window's result the first time, and again each time that it has doubled in length.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...protocol.tokens import pack_ids, unpack_ids
from ...protocol.trace import Message
from ..call import Tools
from ..messages import reasoning_of, text_of
from .appender import TurnAppender
from .rows import WIDTH, Earlier, common_ids

_SURROGATE = re.compile("[\ud800-\udfff]")
_MIN_LEFT_OUT = 8  # Messages. With fewer, a window saves nothing.
_CONTEXT_IDS = 8  # Decoded before two texts part, as an id may begin inside a character or lose its leading space.


@dataclass(slots=True)
class WindowCheck:
    """What one conversation has shown of windows."""

    passed: bool = True
    length: int = 0  # In messages, at the last check.


class PromptBuilder:
    def __init__(self, tokenizer: Any, renderer: Any, appender: TurnAppender | None) -> None:
        self._tokenizer = tokenizer
        self._renderer = renderer
        self._appender = appender
        self._stop_ids = frozenset(renderer.get_stop_token_ids())

    def render(self, messages: list[Message], tools: Tools) -> bytes:
        return pack_ids(self._renderer.render_ids(_plain(messages), tools=tools, add_generation_prompt=True))

    def build(self, messages: list[Message], tools: Tools, earlier: Earlier | None, check: WindowCheck) -> bytes:
        """The earlier turn's ids and then the new messages alone, or where the template rewrites, its own text."""
        if earlier is None or not (new := messages[earlier.depth :]):
            return self.render(messages, tools)
        if self._appender is None and (bridged := self._bridge(self._renderer, earlier, new, tools)):
            return bridged
        asked = messages[: earlier.depth - 1]
        window = _window(asked, new) if check.passed else None
        quick = self._from_window(window, messages[earlier.depth - 1], new, tools, earlier) if window else None
        if quick and len(messages) < 2 * check.length:
            return quick
        whole = self._append(asked, new, tools, earlier, None)
        whole = whole or self._extended_if_same(self.render(messages, tools), new, tools, earlier)
        if quick:
            check.passed, check.length = self._same_text(quick, whole), len(messages)
        return quick if quick and check.passed else whole

    def last_turn(self, prompt: bytes) -> list[int]:
        """A prompt's end, with its last stop token. Renderers read no further back, but would copy every id."""
        count = 512
        while self._stop_ids.isdisjoint(ids := unpack_ids(prompt[-count * WIDTH :])) and len(ids) == count:
            count *= 4
        return ids

    def _from_window(
        self, asked: list[Message], reply: Message, new: list[Message], tools: Tools, earlier: Earlier
    ) -> bytes | None:
        if appended := self._append(asked, new, tools, earlier, earlier.prompt_ids):
            return appended
        before, after = self.render(asked, tools), self.render([*asked, reply, *new], tools)
        spliced = self._splice(earlier.prompt_ids, before, after)
        return spliced and self._extended_if_same(spliced, new, tools, earlier)

    def _splice(self, prompt: bytes, before: bytes, after: bytes) -> bytes | None:
        """Change the prompt's end as `before` changed to `after`. None unless it is `before` with a longer middle."""
        kept = common_ids(before, after) * WIDTH
        removed, ending = before[kept:], before[common_ids(prompt, before) * WIDTH :]
        if not prompt.endswith(removed):
            return None
        # The model may have split a word in an unusual way.
        if not prompt.endswith(ending) and not self._decode(prompt[-2 * len(ending) :]).endswith(self._decode(ending)):
            return None
        return prompt[: len(prompt) - len(removed)] + after[kept:]

    def _append(
        self, asked: list[Message], new: list[Message], tools: Tools, earlier: Earlier, prompt: bytes | None
    ) -> bytes | None:
        # The reply as it was sampled: with an echo that lacks its reasoning, dropping it would look like appending.
        tail = self._appender and self._appender.tail(_plain([*asked, earlier.reply]), _plain(new), tools, prompt)
        if not tail:
            return None
        # A turn that was cut by length gets its closing token here, untrained.
        is_closed = earlier.token_ids[-WIDTH:] == tail[:WIDTH]
        return b"".join([earlier.prompt_ids, earlier.token_ids, tail[WIDTH:] if is_closed else tail])

    def _extended_if_same(self, rendered: bytes, new: list[Message], tools: Tools, earlier: Earlier) -> bytes:
        """A renderer that drops old reasoning refuses to extend at every user message, even with none to drop."""
        kept = self._keeping and self._bridge(self._keeping, earlier, new, tools)
        return kept if kept and self._same_text(kept, rendered) else rendered

    @cached_property
    def _keeping(self) -> Any:
        """The same renderer, but keeping all reasoning, if it can."""
        config = self._renderer.config
        try:
            return type(self._renderer)(self._tokenizer, config.model_copy(update={"thinking_retention": "all"}))
        except ValueError:
            return None

    def _bridge(self, renderer: Any, earlier: Earlier, new: list[Message], tools: Tools) -> bytes | None:
        prompt, end = earlier.prompt_ids, self.last_turn(earlier.prompt_ids)
        bridged = renderer.bridge_to_next_turn(end, unpack_ids(earlier.token_ids), _plain(new), tools=tools)
        return prompt[: len(prompt) - len(end) * WIDTH] + pack_ids(bridged.token_ids) if bridged else None

    def _same_text(self, one: bytes, other: bytes) -> bool:
        start = max(common_ids(one, other) - _CONTEXT_IDS, 0) * WIDTH
        return self._decode(one[start:]) == self._decode(other[start:])

    def _decode(self, ids: bytes) -> str:
        return self._tokenizer.decode(unpack_ids(ids))


def _window(asked: list[Message], new: list[Message]) -> list[Message] | None:
    """The messages that were answered, without those in the middle. None if there are too few of those."""
    start = len(asked) - 1
    if not all(map(_is_tool_result, new)):  # Templates may now drop the reasoning since the user last spoke.
        while start > 0 and (asked[start].get("role") != "user" or _is_tool_result(asked[start])):
            start -= 1
    while start > 0 and asked[start].get("role") != "assistant":
        start -= 1
    first = next((index for index, message in enumerate(asked) if message.get("role") == "assistant"), start)
    return asked[:first] + asked[start:] if start - first >= _MIN_LEFT_OUT else None


def _is_tool_result(message: Message) -> bool:
    return message.get("role") == "tool" or text_of(message).lstrip().startswith("<tool_response>")


def _plain(messages: list[Message]) -> list[Message]:
    return list(map(_for_template, messages))


def _for_template(message: Message) -> Message:
    plain = {name: value for name, value in message.items() if value is not None and name != "reasoning"}
    plain["content"] = text_of(message)
    if plain.get("role") == "developer":
        plain["role"] = "system"
    if reasoning := reasoning_of(message):
        plain["reasoning_content"] = reasoning
    return encodable(plain)


def encodable(value: Any) -> Any:
    """Tokenizers refuse lone surrogates."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, dict):
        return {key: encodable(item) for key, item in value.items()}
    return [encodable(item) for item in value] if isinstance(value, list) else value
