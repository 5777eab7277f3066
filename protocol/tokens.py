"""Token data: packed little-endian arrays on the wire, and training rows for a trainer."""

import operator
import struct
from collections.abc import Collection
from typing import Any, NamedTuple

from msgspec import Struct

from .errors import SetupError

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


class Sequence(Struct):
    """One training row: four equally long lists, or numpy arrays."""

    token_ids: Any
    mask: Any
    logprobs: Any
    versions: Any = None  # The policy version that sampled each token; -1 where not sampled or not known.
    chat: str | None = None  # The name of its chat.
    reward: float | None = None  # Its chat's, or the rollout's.
    spans: list[RewardSpan] = []  # One for each of its turns.

    def __eq__(self, other: object) -> bool:
        """Rows are equal if their tokens are."""
        arrays = operator.attrgetter("token_ids", "mask", "logprobs", "versions")
        return arrays(self) == arrays(other) if isinstance(other, Sequence) else NotImplemented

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
        for start, end, version in row.versions:
            sequence.versions[start:end] = version if arrays else [version] * (end - start)
    return sequences


def _as_lists(row: TokenRow) -> Sequence:
    return Sequence(unpack_ids(row.token_ids), list(row.mask), unpack_logprobs(row.logprobs))


def _as_arrays(row: TokenRow) -> Sequence:
    try:
        from numpy import frombuffer, full
    except ImportError:
        raise SetupError("sequences(arrays=True) needs numpy. Run: pip install numpy") from None
    ids, mask, logprobs = frombuffer(row.token_ids, "<u4"), frombuffer(row.mask, "u1"), frombuffer(row.logprobs, "<f4")
    return Sequence(ids, mask, logprobs, full(len(mask), -1, "i8"))
