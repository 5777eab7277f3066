"""The ids that a Jinja chat template adds after a sampled turn."""

from typing import Any

from ...protocol.codec import DecodeError, from_json
from ...protocol.tokens import pack_ids
from ...protocol.trace import Message
from ..call import Tools

_MARK = "rolloutd0mark"


class TurnAppender:
    """Extends a sampled turn by a Jinja chat template, for models that `renderers` has no code for."""

    def __init__(self, tokenizer: Any, template_options: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._options = template_options
        # The token that closes an assistant's turn. It need not be the tokenizer's end-of-sequence token.
        probe = self._render([{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}], None, False)
        after = probe.partition(_MARK)[2].lstrip()
        added: dict[str, int] = tokenizer.get_added_vocab()
        self._close = max((token for token in added if after.startswith(token)), key=len, default="")
        self.close_id = added.get(self._close)

    def tail(
        self, history: list[Message], new: list[Message], tools: Tools, prompt: bytes | None = None
    ) -> bytes | None:
        """The ids from the token that closes the last turn of `history` to the end of the next prompt.

        None unless the template shows, on this very conversation, that it only appends: the prompt that was answered,
        the answered turn and the next prompt must each open with the one before. A template that drops old reasoning,
        moves the system prompt or closes the last turn in another way fails that.

        If `history` is shortened, `prompt` has the ids that were really answered, and must end in the same way.
        """
        if self.close_id is None or any(message.get("role") == "assistant" for message in new):
            return None
        asked = self._render(history[:-1], tools, True)
        answered = self._render(history, tools, False)
        end = answered.rfind(self._close)
        if end < len(asked) or not answered.startswith(asked):
            return None
        if prompt and not prompt.endswith(self._encode(asked[max(asked.rfind(self._close), 0) :])):
            return None
        following = self._render(history + new, tools, True)
        if not following.startswith(answered[:end] + self._close):
            return None
        # The closing token is never merged with its neighbours, so the tail's ids do not depend on what came before.
        ids = self._encode(following[end:])
        return ids if ids.startswith(pack_ids([self.close_id])) else None

    def _encode(self, text: str) -> bytes:
        return pack_ids(self._tokenizer.encode(text, add_special_tokens=False))

    def _render(self, messages: list[Message], tools: Tools, ask: bool) -> str:
        messages = [_with_parsed_arguments(message) for message in messages]
        options = {**self._options, "tools": tools, "add_generation_prompt": ask, "tokenize": False}
        return self._tokenizer.apply_chat_template(messages, **options)


def _with_parsed_arguments(message: Message) -> Message:
    """Templates expect a tool call's arguments as a mapping."""
    if not message.get("tool_calls"):
        return message
    try:
        calls = [
            {**call, "function": {**call["function"], "arguments": from_json(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    except DecodeError:
        return message
    return {**message, "tool_calls": calls}
