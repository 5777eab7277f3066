"""Turns joined into training rows, in which each sampled token is unmasked once."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...protocol.tokens import TokenRow, VersionSpan
from ...protocol.trace import Message
from ..completion import Sampled

WIDTH = 4  # Bytes in a packed id or logprob.


class Span(NamedTuple):
    """Where a turn's sampled tokens stand."""

    row: int
    start: int
    end: int


@dataclass(slots=True)
class Earlier:
    """The turn that a prompt continues: its first `depth` messages, of which the last was sampled."""

    depth: int
    reply: Message
    prompt_ids: bytes
    token_ids: bytes


@dataclass(slots=True)
class _GrowingRow:
    parent: int = 0
    shared: int = 0
    ids: bytearray = field(default_factory=bytearray)  # All of them. The other two arrays begin after `shared`.
    mask: bytearray = field(default_factory=bytearray)
    logprobs: bytearray = field(default_factory=bytearray)
    versions: list[VersionSpan] = field(default_factory=list)


class Rows:
    def __init__(self) -> None:
        self._rows: list[_GrowingRow] = []

    @property
    def breaks(self) -> int:
        return max(len(self._rows) - 1, 0)

    def add(self, turn: Sampled, versions: list[VersionSpan]) -> Span:
        index = self._row_for(turn.prompt_ids)
        row = self._rows[index]
        context = turn.prompt_ids[len(row.ids) :]
        row.ids += context + turn.token_ids
        row.mask += bytes(len(context) // WIDTH) + b"\1" * (len(turn.token_ids) // WIDTH)
        row.logprobs += bytes(len(context)) + turn.logprobs
        first = len(turn.prompt_ids) // WIDTH
        row.versions += [(first + start, first + end, version) for start, end, version in versions]
        return Span(index, first, len(row.ids) // WIDTH)

    def read(self, span: Span) -> tuple[bytes, bytes]:
        """A turn's prompt ids and sampled ids."""
        ids = self._rows[span.row].ids
        return bytes(ids[: span.start * WIDTH]), bytes(ids[span.start * WIDTH : span.end * WIDTH])

    def packed(self, chat: str | None = None, first: int = 0) -> list[TokenRow]:
        """The rows as they travel, in a trace that has `first` rows before them."""
        return [
            TokenRow(
                bytes(row.ids[row.shared * WIDTH :]),
                bytes(row.mask),
                bytes(row.logprobs),
                row.parent + first if row.shared else 0,
                row.shared,
                row.versions.copy(),
                chat,
            )
            for row in self._rows
        ]

    def _row_for(self, prompt: bytes) -> int:
        """The longest row that the prompt extends, or else a new one."""
        rows = self._rows
        if extended := [(len(row.ids), index) for index, row in enumerate(rows) if prompt.startswith(row.ids)]:
            return max(extended)[1]
        # Sharing the opening keeps a trace linear even if every turn breaks, as when reasoning is dropped.
        shared, parent = max(((common_ids(prompt, row.ids), index) for index, row in enumerate(rows)), default=(0, 0))
        rows.append(_GrowingRow(parent if shared else 0, shared, bytearray(prompt[: shared * WIDTH])))
        return len(rows) - 1


def common_ids(prompt: bytes, ids: bytes | bytearray) -> int:
    """How many ids both open with. Halving leaves the comparing to C."""
    if prompt.startswith(ids):
        return len(ids) // WIDTH
    low, high = 0, min(len(prompt), len(ids)) // WIDTH
    while low < high:
        middle = (low + high + 1) // 2
        if prompt.startswith(ids[low * WIDTH : middle * WIDTH], low * WIDTH):
            low = middle
        else:
            high = middle - 1
    return low
