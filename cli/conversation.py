"""A conversation as lines for a terminal. Whoever prints them makes them `printable`."""

from collections.abc import Iterator

from ..inference.messages import media_of, text_of
from ..protocol.trace import Message
from ..protocol.wording import clip

SHOWN = 2_000  # Characters of one message.
WHOLE = 2**40


def labelled(label: str, text: str, limit: int = SHOWN) -> str:
    """The text's later lines are indented, so that none can pass for a label."""
    label = " ".join(label.split())
    return f"{label:<10.20} " + clip(text, limit).expandtabs(4).replace("\n", "\n" + " " * 11)


def message_lines(messages: list[Message], limit: int = SHOWN) -> Iterator[str]:
    for message in messages:
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            yield labelled("reasoning", str(reasoning), limit)
        if text_of(message) or not message.get("tool_calls"):
            yield labelled(str(message.get("role")), text_of(message) + "[media]" * bool(media_of(message)), limit)
        for call in message.get("tool_calls") or ():
            function = call.get("function") or {}
            yield labelled("call", f"{function.get('name')}({function.get('arguments')})", limit)
