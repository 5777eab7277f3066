"""One model call: its request body, and its cost against the rollout's budgets."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ..protocol.codec import to_json
from ..protocol.messages import Budgets, ModelSpec
from ..protocol.trace import Message
from .completion import Completion
from .messages import same_message

Settings = dict[str, Any]
Tools = list[dict[str, Any]] | None

LENGTH_LIMITS = ("max_completion_tokens", "max_tokens")
# A call is one answer to the rollout's own messages, whatever the settings say.
_RESERVED = frozenset(("model", "messages", "tools", "stream", "stream_options", "n", "extra_body"))
BYTES_PER_TOKEN = 4  # For estimates.


class Caller(Enum):
    MAIN = auto()
    SUB_AGENT = auto()  # Trained, but not the main conversation.
    SIDE = auto()  # An agent's chore, such as a title, or a command that the agent ran. Never trained.


@dataclass(slots=True, eq=False)
class ModelCall:
    messages: list[Message]
    tools: Tools
    model: ModelSpec
    sampling: Settings  # The trainer's, or the environment's.
    extra: Settings  # An agent's, which give way.
    trained: bool
    counted: bool  # Against the token budgets.
    caller: Caller = Caller.MAIN
    chat: str | None = None  # The name of its chat.
    parallel: bool = False  # An identical call was made beside it, so its caller wants several samples.
    number: int | None = None  # In the rollout's log of calls.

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

    def asks_the_same(self, other: "ModelCall") -> bool:
        return (
            len(self.messages) == len(other.messages)
            and (self.trained, self.chat, self.model) == (other.trained, other.chat, other.model)
            and self.tools == other.tools
            and all(map(same_message, reversed(self.messages), reversed(other.messages)))
        )


def flatten(settings: Settings | None) -> Settings:
    """Settings as they go in a body: `extra_body` is merged in, as the openai SDK does, and None means unset."""
    if not settings:
        return {}
    if isinstance(nested := settings.get("extra_body"), dict):
        settings = {**settings, **nested}
    return {name: value for name, value in settings.items() if value is not None and name not in _RESERVED}


class BudgetLedger:
    def __init__(self, budgets: Budgets) -> None:
        self._budgets = budgets
        self._turns = 0  # Answered or in flight.
        self._input = 0
        self._output = 0

    def reserve(self, call: ModelCall) -> str | None:
        """Take a turn for a call, or return the stop condition that refuses it."""
        budgets = self._budgets
        if call.trained and budgets.max_turns and self._turns >= budgets.max_turns:
            return "max_turns_reached"
        if call.counted:
            if budgets.max_input_tokens and self._input >= budgets.max_input_tokens:
                return "max_input_tokens"
            if budgets.max_output_tokens and self._output >= budgets.max_output_tokens:
                return "max_output_tokens"
            if budgets.max_total_tokens and self._input + self._output >= budgets.max_total_tokens:
                return "max_total_tokens"
        self._turns += call.trained
        return None

    def release(self, call: ModelCall) -> None:
        self._turns -= call.trained

    def charge(self, call: ModelCall, completion: Completion) -> None:
        budgets = self._budgets
        if not call.counted or not (budgets.max_input_tokens or budgets.max_output_tokens or budgets.max_total_tokens):
            return
        if completion.input_tokens or completion.output_tokens:
            self._input += completion.input_tokens
            self._output += completion.output_tokens
        else:  # Without an estimate, an endpoint that reports no usage would have no budget.
            self._input += len(to_json([call.messages, call.tools])) // BYTES_PER_TOKEN
            self._output += len(to_json(completion.message)) // BYTES_PER_TOKEN
