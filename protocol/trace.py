"""The trace: everything that one rollout produced."""

from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Struct

from .tokens import RewardSpan, Sequence, TokenRow, expand_rows

Message = dict[str, Any]  # In the OpenAI chat format.
TOOL_ERRORS = "tool_errors"  # The metric that counts tool calls that raised. Absent when none did.


class Phase(StrEnum):
    """Where a rollout is, or where it failed."""

    QUEUE = "queue"
    WORKER = "worker"
    SETUP = "setup"
    ROLLOUT = "rollout"
    MODEL = "model"
    TOOL = "tool"
    SANDBOX = "sandbox"
    AGENT = "agent"
    SCORING = "scoring"
    ENCODING = "encoding"
    TEARDOWN = "teardown"


class TraceError(Struct):
    """Why a rollout has no reward."""

    phase: str  # A Phase, or one from a later release.
    cause: str  # For people.
    retryable: bool = False  # Whether the same request could succeed later.
    code: str = "error"  # For programs and metrics: one of a small fixed set.
    traceback: str | None = None
    stop_condition: str | None = None  # If scoring failed: how the rollout itself had ended.


class Usage(Struct):
    """Tokens, summed over the trained turns."""

    input_tokens: int = 0
    output_tokens: int = 0
    replayed_tokens: int = 0  # Those of `output_tokens` that an attempt on a worker that died had sampled.
    discarded_tokens: int = 0  # Sampled, but in no turn: a call started again, or its answer could not be replayed.


class Timings(Struct):
    """Seconds. Calls that overlap are each counted in full."""

    started: float = 0.0  # Unix time.
    queue: float = 0.0
    model: float = 0.0
    tools: float = 0.0
    sandbox: float = 0.0
    scoring: float = 0.0
    total: float = 0.0  # In the worker, so without `queue`.
    by_tool: dict[str, float] = {}  # `tools`, by the tool's name.
    by_reward: dict[str, float] = {}  # `scoring`, by the name of the reward or metric.


class Branch(Struct, omit_defaults=True):
    """A conversation beside the main one: a sub-agent's, a judge's, or one from before a rewrite."""

    messages: list[Message]
    # It opens with the first `shared` messages of conversation `parent`, which comes before it.
    parent: int = 0
    shared: int = 0


class Turn(Struct, omit_defaults=True):
    """One answered model call."""

    conversation: int  # An index into `Trace.conversations()`.
    message: int  # Where the reply stands in that conversation.
    finish_reason: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    trained: bool = True
    # With token data: of sequence `row`, the prompt is [:start] and the sampled tokens are [start:end].
    row: int | None = None
    start: int = 0
    end: int = 0
    policy_version: int | None = None  # Of its first token.
    chat: str | None = None  # The name of its chat.
    reward: float | None = None  # If turns of its chat have rewards of their own: the chat's, less the other turns'.


class NamedChat(Struct, omit_defaults=True):
    """A player, or another role. Chats that were opened under one name count as one."""

    trained: bool = True
    conversation: int | None = None  # The one with its last turn.
    reward: float | None = None  # What went to the whole rollout, to this chat and to its turns.


class Credit(Struct, omit_defaults=True):
    """A part of a reward that went to one chat, or to one turn."""

    reward: str  # The reward's name.
    score: float  # Before weighting.
    chat: str | None = None
    turn: int | None = None  # An index into `Trace.turns`.


class Trace(Struct, kw_only=True):
    id: str = ""
    env: str = ""
    task_idx: int | None = None
    task: dict[str, Any] | None = None  # If the request gave the task's fields, and in a recording or an eval's row.
    messages: list[Message] = []  # The main conversation: the one with the last trained turn.
    completion: str = ""  # The text of that turn.
    reward: float | None = None  # The weighted sum of `rewards`, and the mean of the trained chats' rewards.
    rewards: dict[str, float] = {}  # Before weighting. One that does not apply is absent.
    metrics: dict[str, float] = {}
    info: dict[str, Any] = {}  # The environment's own notes, which rewards can read.
    stop_condition: str = "completed"
    truncated: bool = False  # A length limit, the context window or a budget cut it short.
    error: TraceError | None = None
    attempts: int = 1
    usage: Usage = msgspec.field(default_factory=Usage)
    timings: Timings = msgspec.field(default_factory=Timings)
    policy_version: int | None = None  # The request's. For a client that uses `resume`, that of its oldest token.
    dropped: int = 0  # Spare members of its group that were started, and are not returned.
    tags: tuple[str, ...] = ()
    tools: list[dict[str, Any]] = []  # The schemas offered in the main conversation.
    turns: list[Turn] = []
    branches: list[Branch] = []
    token_rows: list[TokenRow] = []
    token_breaks: int = 0  # How often a trained turn's prompt did not extend an earlier sequence.
    no_tokens: str | None = None  # Why there is no token data, when there is none.
    chats: dict[str, NamedChat] = {}  # In the order in which they were opened. If some are trained, "" is the rest.
    credits: list[Credit] = []

    def conversations(self) -> list[list[Message]]:
        """The main conversation, then each branch in full."""
        whole = [self.messages]
        for branch in self.branches:
            whole.append(whole[branch.parent][: branch.shared] + branch.messages)
        return whole

    def sequences(self, *, arrays: bool = False) -> list[Sequence]:
        """Training rows, in which each sampled token is unmasked exactly once.

        They hold lists, or with `arrays=True` read-only numpy views of the received bytes.
        """
        sequences = expand_rows(self.token_rows, arrays)
        for sequence in sequences:
            sequence.reward = self.reward_of(sequence.chat)
        for turn in self.turns:
            if turn.row is not None and turn.row < len(sequences):  # A saved trace may have left its rows out.
                sequence = sequences[turn.row]
                reward = sequence.reward if turn.reward is None or self.reward is None else turn.reward
                sequence.spans.append(RewardSpan(turn.start, turn.end, reward))
        return sequences

    def reward_of(self, chat: str | None) -> float | None:
        """The reward of the chat with this name, or with None of the chats that have no name."""
        named = self.chats.get(chat or "")
        return self.reward if named is None or self.reward is None else named.reward

    def fail(self, error: TraceError) -> None:
        """Take the reward away. The first error is the cause, so it stays."""
        if self.error is None:
            ended = self.stop_condition if error.phase == Phase.SCORING else None
            self.error = msgspec.structs.replace(error, phase=str(error.phase), stop_condition=ended)
        self.reward = None
        for part in (*self.chats.values(), *self.turns):
            part.reward = None
        self.stop_condition = "error"


def has_several_rewards(trace: Trace) -> bool:
    """Whether its trained turns belong to chats with different rewards."""
    return len({trace.reward_of(turn.chat) for turn in trace.turns if turn.trained}) > 1
