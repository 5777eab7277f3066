"""One model call: what was asked, and the request body for it."""

from dataclasses import dataclass
from typing import Any

from ..protocol.messages import ModelSpec
from ..protocol.trace import Message
from .messages import same_message

Settings = dict[str, Any]
Tools = list[dict[str, Any]] | None

LENGTH_LIMITS = ("max_completion_tokens", "max_tokens")
# A call is one answer to the rollout's own messages, whatever the settings say.
_RESERVED = frozenset(("model", "messages", "tools", "stream", "stream_options", "n", "extra_body"))


@dataclass(slots=True, eq=False)
class Call:
    messages: list[Message]
    tools: Tools
    model: ModelSpec
    sampling: Settings  # The trainer's, or the environment's.
    extra: Settings  # An agent's, which give way.
    trained: bool
    counted: bool  # Against the token budgets.
    parallel: bool = False  # An identical call was made beside it, so its caller wants several samples.

    def body(self) -> dict[str, Any]:
        body = {"model": self.model.name, "messages": self.messages, **self.settings()}
        if self.tools:
            body["tools"] = self.tools
        return body

    def settings(self) -> Settings:
        extra = self.extra
        if not extra:
            return self.sampling
        # The limit has two names, and an engine would pick the agent's if it got both.
        if any(name in self.sampling for name in LENGTH_LIMITS):
            extra = {name: value for name, value in extra.items() if name not in LENGTH_LIMITS}
        return {**extra, **self.sampling}

    def asks_the_same(self, other: "Call") -> bool:
        return (
            (self.trained, self.model, self.tools) == (other.trained, other.model, other.tools)
            and len(self.messages) == len(other.messages)
            and all(map(same_message, reversed(self.messages), reversed(other.messages)))
        )


def flatten(settings: Settings | None) -> Settings:
    """Settings as they go in a body: `extra_body` is merged in, as the openai SDK does, and None means unset."""
    if not settings:
        return {}
    if isinstance(nested := settings.get("extra_body"), dict):
        settings = {**settings, **nested}
    return {name: value for name, value in settings.items() if value is not None and name not in _RESERVED}
