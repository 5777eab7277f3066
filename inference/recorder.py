"""A rollout's calls as a tree of messages, and that tree as a trace.

Every call's prompt and reply are a path from the root. Calls that continue one another share a path. A sub-agent, a
judge or a rewritten history leaves it, and becomes a branch.
"""

from collections import defaultdict
from dataclasses import dataclass

from ..protocol.tokens import VersionSpan
from ..protocol.trace import Branch, Message, NamedChat, Trace, Turn, Usage
from .call import Caller, ModelCall, Tools
from .completion import Completion, Sampled
from .messages import same_message, snapshot, text_of
from .prefixes import PrefixCache
from .tokens.rows import Earlier, Rows, Span


@dataclass(slots=True, eq=False)
class MessageNode:
    message: Message
    depth: int  # How many messages the conversation has, up to and with this one.
    parent: "MessageNode | None"
    continued: bool = False  # Whether any message follows it.


@dataclass(slots=True)
class RecordedTurn:
    """An answered call."""

    node: MessageNode
    tools: Tools
    trained: bool
    finish_reason: str | None
    input_tokens: int
    output_tokens: int
    versions: list[VersionSpan]
    caller: Caller
    chat: str | None
    span: Span | None = None


class Recorder:
    def __init__(self, trace: Trace, no_tokens: str | None) -> None:
        self._trace = trace
        self._roots: dict[str | None, MessageNode] = {}  # Named chats share no message and no row.
        # Not on the nodes: a cycle would keep every message in memory until the collector ran.
        self._children: dict[MessageNode, list[MessageNode]] = {}
        self._answers: dict[MessageNode, RecordedTurn] = {}
        self._rows: dict[str | None, Rows] = defaultdict(Rows)
        self._matches: dict[str | None, PrefixCache[list[MessageNode]]] = defaultdict(PrefixCache)
        self._no_tokens = no_tokens
        # A trace that is scored again keeps what it has, and only gains its judges' calls.
        self._kept = (trace.branches, trace.turns) if trace.messages or trace.turns else None

    def add(self, call: ModelCall, completion: Completion) -> RecordedTurn:
        node = self._deepest(call)
        if node.continued:
            del self._matches[call.chat]  # A known prefix may now match the new branch too.
        # The reply is always a new node: two equal samples are still two turns.
        for message in (*call.messages[node.depth :], snapshot(completion.message)):
            child = MessageNode(message, node.depth + 1, node)
            self._children.setdefault(node, []).append(child)
            node.continued = True
            node = child
        counts = completion.input_tokens, completion.output_tokens
        answer = RecordedTurn(
            node,
            call.tools,
            call.trained,
            completion.finish_reason,
            *counts,
            completion.versions,
            call.caller,
            call.chat,
        )
        self._answers[node] = answer
        if call.trained and not self._no_tokens:
            if isinstance(completion.tokens, Sampled):
                answer.span = self._rows[call.chat].add(completion.tokens, completion.versions)
            else:  # Rows that lack a turn would train on a part of the rollout as if it were the whole.
                self._no_tokens = completion.tokens or "a turn had no token data"
        return answer

    def check(self, call: ModelCall, completion: Completion) -> None:
        """Raises if an answer's arrays do not fit those of its chat's other turns."""
        if call.trained and not self._no_tokens and isinstance(completion.tokens, Sampled):
            self._rows[call.chat].check(completion.tokens)

    @property
    def oldest_version(self) -> int | None:
        trained = (answer for answer in self._answers.values() if answer.trained)
        return min((version for answer in trained for _, _, version in answer.versions), default=None)

    def newest(self) -> tuple[dict[str, list[Message]], str | None, int]:
        """Each chat's newest conversation by `chat_label`, the label of the last trained one, and the trained turns."""
        answers = list(self._answers.values())
        ends = {chat_label(answer.chat, answer.trained): answer.node for answer in answers}
        trained = [chat_label(answer.chat, True) for answer in answers if answer.trained]
        return {label: _place(node, {}, 0)[0] for label, node in ends.items()}, (trained or [None])[-1], len(trained)

    def earlier(self, call: ModelCall) -> Earlier | None:
        node: MessageNode | None = self._deepest(call)
        while node is not None and node not in self._answers:
            node = node.parent
        if node is None:
            return None
        answer = self._answers[node]
        if answer.span is None or answer.tools != call.tools:  # Tools are rendered at the prompt's start.
            return None
        return Earlier(node.depth, node.message, *self._rows[call.chat].read(answer.span))

    def _deepest(self, call: ModelCall) -> MessageNode:
        """The end of the longest known path that the call's messages open with. Among equals, the newest."""
        if call.chat not in self._roots:
            self._roots[call.chat] = MessageNode({}, 0, None)
            return self._roots[call.chat]
        cache = self._matches[call.chat]
        matches = cache.find(call.messages)  # For each message, the nodes that end a matching path.
        reached = matches[-1] if matches else [self._roots[call.chat]]
        for message in call.messages[len(matches) :]:
            children = [child for node in reached for child in self._children.get(node, ())]
            further = [child for child in children if same_message(child.message, message)]
            if not further:
                break
            if len(further) > 1 and message.get("tool_calls"):  # Samples that differ only in their calls' ids.
                further.sort(key=lambda child: child.message.get("tool_calls") == message["tool_calls"])
            matches.append(reached := further)
        cache.keep(call.messages[: len(matches)], matches)
        return reached[-1]

    def write(self) -> None:
        trace = self._trace
        placed = dict.fromkeys(self._roots.values(), 0)  # Each node's conversation.
        branches, turns = ([], []) if self._kept is None else (self._kept[0].copy(), self._kept[1].copy())
        first_rows: dict[str | None, int] = {}
        if self._kept is None:
            self._write_main(placed)
            first_rows = self._write_rows()
        for node in self._in_order_of_chats() if trace.chats else self._answers:
            if not node.continued and node not in placed:
                messages, fork = _place(node, placed, len(branches) + 1)
                branches.append(Branch(messages, placed[fork], fork.depth))
        for node, answer in self._answers.items():
            turn = Turn(placed[node], node.depth - 1, answer.finish_reason, answer.input_tokens, answer.output_tokens)
            turn.trained, turn.chat = answer.trained, answer.chat
            if answer.versions and answer.versions[0][0] == 0:
                turn.policy_version = answer.versions[0][2]
            if answer.span is not None and not self._no_tokens:
                row, turn.start, turn.end = answer.span
                turn.row = first_rows[answer.chat] + row
            turns.append(turn)
        trace.branches, trace.turns = branches, turns
        if trace.chats:
            _locate_chats(trace)

    def _in_order_of_chats(self) -> list[MessageNode]:
        """The answers, in an order that does not depend on which chat's call was answered first."""
        places = {name: place for place, name in enumerate(self._trace.chats)}
        return sorted(self._answers, key=lambda node: places.get(self._answers[node].chat or "", len(places)))

    def _write_rows(self) -> dict[str | None, int]:
        """Give the trace its rows, chat by chat. Returns the index of each chat's first row."""
        trace, first_rows = self._trace, {}
        if not trace.no_tokens:
            trace.token_rows, trace.token_breaks = [], 0
            for chat in (*trace.chats, None):
                if rows := self._rows.get(chat):
                    first_rows[chat] = len(trace.token_rows)
                    trace.token_rows += rows.packed(chat, len(trace.token_rows))
                    trace.token_breaks += rows.breaks
        return first_rows

    def _write_main(self, placed: dict[MessageNode, int]) -> None:
        trace = self._trace
        trace.usage = usage = Usage()
        last = None
        for answer in self._answers.values():
            if answer.trained:
                if last is None or answer.caller is Caller.MAIN or last.caller is not Caller.MAIN:
                    last = answer
                usage.input_tokens += answer.input_tokens
                usage.output_tokens += answer.output_tokens
                trace.truncated |= answer.finish_reason == "length"
        if last is not None:
            trace.messages = _place(last.node, placed, 0)[0]
            trace.completion = text_of(last.node.message)
            trace.tools = last.tools or []
        trace.no_tokens = self._no_tokens or (None if last else "no trained call was answered")


def chat_label(name: str | None, trained: bool) -> str:
    return name or ("main" if trained else "untrained")


def _locate_chats(trace: Trace) -> None:
    """Point each chat at its last turn's conversation. Beside trained chats with names, the rest count as one more."""
    has_players = any(chat.trained for chat in trace.chats.values())
    for turn in trace.turns:
        if turn.chat or (turn.trained and has_players):
            trace.chats.setdefault(turn.chat or "", NamedChat()).conversation = turn.conversation


def _place(node: MessageNode, placed: dict[MessageNode, int], conversation: int) -> tuple[list[Message], MessageNode]:
    """Give a conversation the unplaced nodes from `node` upwards. Returns their messages, and where they fork off."""
    messages = []
    while node not in placed and node.parent is not None:
        placed[node] = conversation
        messages.append(node.message)
        node = node.parent
    return messages[::-1], node
