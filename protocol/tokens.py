"""Token data: packed little-endian arrays on the wire, and training rows for a trainer."""

import operator
import struct
from collections.abc import Collection
from typing import Any, NamedTuple

from msgspec import Struct

from .arrays import Arrays, expand_arrays, numpy_for

VersionSpan = tuple[int, int, int]  # Tokens [start:end], and the policy version that sampled them.


class RewardSpan(NamedTuple):
    """A turn's sampled tokens [start:end], and the reward that they earned."""

    start: int
    end: int
    reward: float | None


class TokenRow(Struct, omit_defaults=True):
    """A sequence as it travels. The three arrays have one entry for each token."""

    token_ids: bytes  # u32
    mask: bytes  # u8: 1 where the model sampled the token
    logprobs: bytes  # f32: 0 where it did not
    # The sequence opens with the first `shared` ids of sequence `parent`, which comes before it and trains them.
    parent: int = 0
    shared: int = 0
    versions: list[VersionSpan] = []  # Positions count from the sequence's start, shared ids included.
    chat: str | None = None
    arrays: Arrays = {}  # Positions count as for `versions`. One that covers the prompt opens with the parent's.


class Sequence(Struct):
    """One training row: four equally long lists, or numpy arrays."""

    token_ids: Any
    mask: Any
    logprobs: Any
    versions: Any = None  # The policy version that sampled each token; -1 where not sampled or not known.
    chat: str | None = None  # The name of its chat.
    reward: float | None = None  # Its chat's, or the rollout's.
    spans: list[RewardSpan] = []  # One for each of its turns.
    # Data beside the tokens, in numpy: an entry for each token, or if ragged flat, with `NAME_counts` beside it.
    arrays: dict[str, Any] = {}

    def __eq__(self, other: object) -> bool:
        """Rows are equal if their tokens are."""
        if not isinstance(other, Sequence):
            return NotImplemented
        columns = operator.attrgetter("token_ids", "mask", "logprobs", "versions")
        return all(list(ours) == list(theirs) for ours, theirs in zip(columns(self), columns(other), strict=True))

    def __post_init__(self) -> None:
        if self.versions is None:
            self.versions = [-1] * len(self.token_ids)


def pack_ids(ids: Collection[int]) -> bytes:
    return struct.pack(f"<{len(ids)}I", *ids)


def pack_logprobs(logprobs: Collection[float]) -> bytes:
    return struct.pack(f"<{len(logprobs)}f", *logprobs)


def unpack_ids(data: bytes) -> list[int]:
    return list(struct.unpack(f"<{len(data) // 4}I", data))


def unpack_logprobs(data: bytes) -> list[float]:
    return list(struct.unpack(f"<{len(data) // 4}f", data))


def expand_rows(rows: list[TokenRow], arrays: bool) -> list[Sequence]:
    whole: list[TokenRow] = []
    for row in rows:
        if shared := row.shared:
            prefix = whole[row.parent].token_ids[: 4 * shared]
            row = TokenRow(prefix + row.token_ids, bytes(shared) + row.mask, bytes(4 * shared) + row.logprobs)
        whole.append(row)
    sequences = list(map(_as_arrays if arrays else _as_lists, whole))
    for sequence, row in zip(sequences, rows, strict=True):
        sequence.chat = row.chat
        if row.arrays:
            parent = sequences[row.parent].arrays if row.shared else {}
            sequence.arrays = expand_arrays(row.arrays, len(sequence.mask), parent, row.shared)
        for start, end, version in row.versions:
            sequence.versions[start:end] = version if arrays else [version] * (end - start)
    return sequences


def _as_lists(row: TokenRow) -> Sequence:
    return Sequence(unpack_ids(row.token_ids), list(row.mask), unpack_logprobs(row.logprobs))


def _as_arrays(row: TokenRow) -> Sequence:
    numpy = numpy_for("sequences(arrays=True)")
    ids, mask, logprobs = map(numpy.frombuffer, (row.token_ids, row.mask, row.logprobs), ("<u4", "u1", "<f4"))
    return Sequence(ids, mask, logprobs, numpy.full(len(mask), -1, "i8"))
