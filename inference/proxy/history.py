"""An agent's messages, put in a form that every chat template takes and that each later call extends."""

import re
from dataclasses import dataclass

from ...protocol.trace import Message
from ..completion import Completion
from ..messages import meaning_of, media_of, snapshot, text_of
from .api import Json, content_of, text_part

# Claude Code puts these in its system prompt. They can differ in each call, and say nothing of the task.
_COUNTERS = re.compile(
    r"^x-anthropic-billing-header:.*\n*|\n{0,2}<total_tokens>\w+ tokens left</total_tokens>", re.MULTILINE
)
_NO_MEDIA = "[This file cannot be shown: the model reads only text.]"


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Many templates refuse a system message that is not the first message.

    Those before the first reply are merged. A later one is added to the message before it: at the top it would
    change the prompt's start, and as a user's message it would make templates drop the reasoning so far.
    """
    system: list[Message] = []
    rest: list[Message] = []
    replied = False
    for message in messages:
        replied |= message["role"] == "assistant"
        if message["role"] != "system":
            rest.append(message)
        elif media_of(message):
            rest.append(message | {"role": "user"})
        elif not replied:
            system.append(message)
        elif text := text_of(message):
            note = f"<system-reminder>\n{text}\n</system-reminder>"
            if rest[-1]["role"] == "assistant":
                rest.append({"role": "user", "content": note})
            else:
                rest[-1] = with_text_added(rest[-1], note)
    if not system:
        return rest
    texts = (_COUNTERS.sub("", text_of(message)) for message in system)
    text = "\n\n".join(filter(None, texts))
    # An empty system message of the agent's own stays, since it turns off a template's default one.
    return [system[0] | {"content": text}, *rest] if text or not text_of(system[0]) else rest


def without_media(messages: list[Message]) -> list[Message]:
    """A note stands for each image or file. It joins the tool's result, so that templates keep the reasoning so far."""
    plain: list[Message] = []
    for message in messages:
        if not (media := media_of(message)):
            plain.append(message)
            continue
        text = "\n".join(filter(None, [text_of(message), *[_NO_MEDIA] * len(media)]))
        if message["role"] == "user" and plain and plain[-1]["role"] == "tool":
            plain[-1] = with_text_added(plain[-1], text)
        else:
            plain.append(message | {"content": text})
    return plain


def with_text_added(message: Message, text: str) -> Message:
    content = message["content"]
    parts = [text_part(content)] if isinstance(content, str) else content
    return message | {"content": content_of([*parts, text_part(text)], "\n\n")}


_Place = tuple[int, int]  # A reply's index, and a hash of the message before it.


@dataclass(slots=True)
class _KnownCall:
    place: _Place
    sampled: Json
    echo: Json | None = None  # The form in which the agent first sent it back.


class Echoes:
    """Puts the sampled tool calls back in a history whose agent has altered them, as by filling in defaults.

    Only a call's first echo is taken for the same call. An agent that changes it later is editing its history, perhaps
    to shorten it, and the model must see that.
    """

    def __init__(self) -> None:
        self._by_id: dict[str, list[_KnownCall]] = {}

    def add(self, messages: list[Message], answer: Completion) -> None:
        place = _place(messages, len(messages))
        for call in answer.tool_calls:
            known = self._by_id.setdefault(call["id"], [])
            if not any((each.place, each.sampled) == (place, call) for each in known):
                known.append(_KnownCall(place, snapshot(call)))

    def restore(self, messages: list[Message]) -> None:
        for index, message in enumerate(messages):
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [self._sampled(call, messages, index) for call in calls]

    def _sampled(self, echo: Json, messages: list[Message], index: int) -> Json:
        if not (known := self._by_id.get(echo["id"])):
            # The agent wrote this call itself, as an example, and an engine may yet use its id.
            self._by_id[echo["id"]] = [_KnownCall(_place(messages, index), echo, echo)]
            return echo
        if len(known) > 1:  # Some engines number the calls of each reply from 0.
            place = _place(messages, index)
            known = [each for each in known if each.place == place]
        for each in known:
            if each.echo == echo:
                return each.sampled
        known = [each for each in known if each.echo is None]
        if len(known) > 1:
            known = [each for each in known if meaning_of(each.sampled) == meaning_of(echo)]
        if len(known) != 1:
            return echo
        known[0].echo = echo
        return known[0].sampled


def _place(messages: list[Message], index: int) -> _Place:
    return index, hash(text_of(messages[index - 1])) if index else 0
