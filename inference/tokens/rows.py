"""Turns joined into training rows, in which each sampled token is unmasked once."""

from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from msgspec.structs import replace

from ...protocol.arrays import Arrays, TokenArray, clip
from ...protocol.tokens import TokenRow, VersionSpan
from ...protocol.trace import Message
from ..completion import Sampled
from .arrays import check_like, missing_in_part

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
    arrays: Arrays = field(default_factory=dict)  # Those of its row.

    def covered(self, prompt: bytes) -> int:
        """How many of a prompt's positions its row has, in the arrays that cover prompts."""
        ends = [pieces[-1].end for pieces in self.arrays.values() if pieces[0].covers_prompt]
        # Not the turn's last token, which only a later turn can give, nor the prompt's, so that some entry is sent.
        return min(*ends, common_ids(prompt[:-WIDTH], (self.prompt_ids + self.token_ids)[:-WIDTH])) if ends else 0


@dataclass(slots=True)
class _GrowingRow:
    parent: int = 0
    shared: int = 0
    ids: bytearray = field(default_factory=bytearray)  # This and the next two arrays begin after `shared`.
    mask: bytearray = field(default_factory=bytearray)
    logprobs: bytearray = field(default_factory=bytearray)
    versions: list[VersionSpan] = field(default_factory=list)
    arrays: Arrays = field(default_factory=dict)  # As they travel.
    prompt_arrays: Arrays = field(default_factory=dict)  # Those that cover prompts, with the parent's pieces too.

    @property
    def length(self) -> int:
        return self.shared + len(self.mask)


class Rows:
    def __init__(self) -> None:
        self._rows: list[_GrowingRow] = []
        self._like: Arrays | None = None  # The arrays of a turn. All that sampled a token have the same ones.

    @property
    def breaks(self) -> int:
        return max(len(self._rows) - 1, 0)

    def check(self, turn: Sampled) -> None:
        """Raises unless the turn's arrays join those of the rows without a gap."""
        if self._like is not None and turn.token_ids:
            check_like(turn.arrays, self._like)
            if new := turn.arrays.keys() - self._like.keys():
                raise missing_in_part(min(new))
        for name, (first, *_) in turn.arrays.items():
            if first.covers_prompt and first.start > self._most_known(name, turn.prompt_ids)[0]:
                raise missing_in_part(name)

    def add(self, turn: Sampled, versions: list[VersionSpan]) -> Span:
        index = self._row_for(turn.prompt_ids)
        row = self._rows[index]
        if turn.token_ids:
            self._like = turn.arrays
        if self._like:
            self._add_arrays(row, turn)
        context = turn.prompt_ids[row.length * WIDTH :]
        row.ids += context + turn.token_ids
        row.mask += bytes(len(context) // WIDTH) + b"\1" * (len(turn.token_ids) // WIDTH)
        row.logprobs += bytes(len(context)) + turn.logprobs
        first = len(turn.prompt_ids) // WIDTH
        row.versions += [(first + start, first + end, version) for start, end, version in versions]
        return Span(index, first, row.length)

    def _add_arrays(self, row: _GrowingRow, turn: Sampled) -> None:
        """Positions that the row or its parent has keep their values, which the weights of their time gave."""
        for name, (like, *_) in (self._like or {}).items():
            pieces, own = turn.arrays.get(name, []), row.arrays.setdefault(name, [])
            known = 0
            if like.covers_prompt:
                if name not in row.prompt_arrays:
                    inherited = self._rows[row.parent].prompt_arrays.get(name, [])
                    row.prompt_arrays[name] = clip(inherited, 0, row.shared)
                whole = row.prompt_arrays[name]
                known = whole[-1].end if whole else 0
                if pieces and pieces[0].start > known:  # The turn before it is in another row.
                    pieces = clip(self._most_known(name, turn.prompt_ids)[1], known, pieces[0].start) + pieces
                pieces = clip(pieces, known, pieces[-1].end) if pieces else []
                whole += pieces
            own += pieces
            if not own:  # An empty piece still tells the array's form.
                own.append(replace(like.clipped(0, 0), start=known))

    def _most_known(self, name: str, prompt: bytes) -> tuple[int, list[TokenArray]]:
        """How many of a prompt's positions some row has in an array, and that row's pieces."""
        having = zip(self._common_lengths(prompt), (row.prompt_arrays.get(name) for row in self._rows), strict=True)
        known = ((min(common, pieces[-1].end), pieces) for common, pieces in having if pieces)
        return max(known, key=itemgetter(0), default=(0, []))

    def read(self, span: Span) -> tuple[bytes, bytes, Arrays]:
        """A turn's prompt ids and sampled ids, and its row's arrays."""
        row = self._rows[span.row]
        sampled = row.ids[(span.start - row.shared) * WIDTH : (span.end - row.shared) * WIDTH]
        return self._first_ids(row, span.start), bytes(sampled), row.arrays

    def _first_ids(self, row: _GrowingRow, count: int) -> bytes:
        parts = []
        while count:
            if count > row.shared:
                parts.append(memoryview(row.ids)[: (count - row.shared) * WIDTH])
                count = row.shared
            row = self._rows[row.parent]
        return b"".join(reversed(parts))

    def _common_lengths(self, prompt: bytes) -> list[int]:
        """For each row, how many ids it and the prompt both open with."""
        lengths: list[int] = []
        for row in self._rows:
            if row.shared and lengths[row.parent] < row.shared:
                lengths.append(lengths[row.parent])
            else:
                lengths.append(row.shared + common_ids(prompt, row.ids, row.shared))
        return lengths

    def packed(self, chat: str | None = None, first: int = 0) -> list[TokenRow]:
        """The rows as they travel, in a trace that has `first` rows before them."""
        return [
            TokenRow(
                bytes(row.ids),
                bytes(row.mask),
                bytes(row.logprobs),
                row.parent + first if row.shared else 0,
                row.shared,
                row.versions.copy(),
                chat,
                {name: pieces.copy() for name, pieces in row.arrays.items()},
            )
            for row in self._rows
        ]

    def _row_for(self, prompt: bytes) -> int:
        """The longest row that the prompt extends, or else a new one."""
        rows = self._rows
        common = [(length, index) for index, length in enumerate(self._common_lengths(prompt))]
        if extended := [(length, index) for length, index in common if length == rows[index].length]:
            return max(extended)[1]
        # Sharing the opening keeps a trace linear even if every turn breaks, as when reasoning is dropped.
        shared, parent = max(common, default=(0, 0))
        rows.append(_GrowingRow(parent if shared else 0, shared))
        return len(rows) - 1


def common_ids(prompt: bytes, ids: bytes | bytearray, start: int = 0) -> int:
    """How many ids both `ids` and the prompt from position `start` open with. Halving leaves the comparing to C."""
    if prompt.startswith(ids, start * WIDTH):
        return len(ids) // WIDTH
    low, high = 0, min(len(prompt) // WIDTH - start, len(ids) // WIDTH)
    while low < high:
        middle = (low + high + 1) // 2
        if prompt.startswith(ids[low * WIDTH : middle * WIDTH], (start + low) * WIDTH):
            low = middle
        else:
            high = middle - 1
    return low
