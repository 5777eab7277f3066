"""A cache that makes a turn's work depend on its new messages, and not on the length of its conversation."""

from itertools import takewhile
from operator import eq
from typing import Generic, TypeVar

from ..protocol.trace import Message

T = TypeVar("T")

_CONVERSATIONS = 8  # A rollout may take turns in several, as with players or sub-agents.
_WORTH_KEEPING = 4  # Messages.


class PrefixCache(Generic[T]):
    """A value for each message of the last few conversations. It may depend on all the messages up to that one."""

    __slots__ = ("_recent",)

    def __init__(self) -> None:
        self._recent: list[tuple[list[Message], list[T]]] = []

    def find(self, messages: list[Message]) -> list[T]:
        """The values for the longest known prefix of these messages, in a new list."""
        found: list[T] = []
        for known, values in self._recent:
            if (length := _common_length(known, messages)) > len(found):
                found = values[:length]
        return found

    def keep(self, messages: list[Message], values: list[T]) -> None:
        """The caller must not change either list afterwards."""
        if len(messages) >= _WORTH_KEEPING:
            others = [entry for entry in self._recent if messages[: len(entry[0])] != entry[0]]
            self._recent = [*others, (messages, values)][-_CONVERSATIONS:]


def _common_length(known: list[Message], messages: list[Message]) -> int:
    if messages[: len(known)] == known:
        return len(known)
    return sum(takewhile(bool, map(eq, known, messages)))
