"""Token data: packed little-endian arrays on the wire, and training rows for a trainer."""

import struct
from collections.abc import Collection
from typing import Any

from msgspec import Struct

from .errors import SetupError


class TokenRow(Struct, omit_defaults=True):
    """A sequence as it travels. The three arrays have one entry for each token."""

    token_ids: bytes  # u32
    mask: bytes  # u8: 1 where the model sampled the token
    logprobs: bytes  # f32: 0 where it did not
    # The sequence opens with the first `shared` ids of sequence `parent`, which comes before it and trains them.
    parent: int = 0
    shared: int = 0


class Sequence(Struct):
    """One training row: three equally long lists, or numpy arrays."""

    token_ids: Any
    mask: Any
    logprobs: Any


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
    if not arrays:
        return [Sequence(unpack_ids(row.token_ids), list(row.mask), unpack_logprobs(row.logprobs)) for row in whole]
    try:
        from numpy import frombuffer
    except ImportError:
        raise SetupError("sequences(arrays=True) needs numpy. Run: pip install numpy") from None
    return [
        Sequence(frombuffer(row.token_ids, "<u4"), frombuffer(row.mask, "u1"), frombuffer(row.logprobs, "<f4"))
        for row in whole
    ]
