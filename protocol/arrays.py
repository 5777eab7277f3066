"""Named arrays that are aligned to a row's tokens, such as an MoE's routing: their pieces, and their numpy form."""

import struct
from math import prod
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from .errors import SetupError

ROUTED_EXPERTS, SAMPLING_MASK = "routed_experts", "sampling_mask"
# The sampling settings that ask for an array, with its name.
ARRAY_FLAGS = {"return_routed_experts": ROUTED_EXPERTS, "return_sampling_mask": SAMPLING_MASK}
COUNTS = "_counts"  # After a ragged array's name, it names the number of entries for each token.


class TokenArray(Struct, omit_defaults=True, gc=False):
    """A piece of an array: the entries of consecutive tokens, from position `start` of a sequence."""

    dtype: str  # As numpy writes it, such as "<i4".
    shape: tuple[int, ...]  # Of one entry.
    data: bytes
    start: int = 0
    counts: bytes | None = None  # i32. A ragged array has this many entries for each token, and any other has one.
    covers_prompt: bool = False  # Otherwise only sampled tokens have entries.
    narrow: bool = False  # Each value fits in one byte, and is stored so.

    @property
    def entry_size(self) -> int:
        return prod(self.shape) * (1 if self.narrow else int(self.dtype[2:]))

    @property
    def end(self) -> int:
        return self.start + (len(self.data) // self.entry_size if self.counts is None else len(self.counts) // 4)

    def clipped(self, start: int, end: int) -> "TokenArray":
        """The part that lies within positions [start:end], which may be empty."""
        length = self.end - self.start
        first = min(max(start - self.start, 0), length)
        last = min(max(end - self.start, first), length)
        if (first, last) == (0, length):
            return self
        low, high, counts = first, last, None
        if self.counts is not None:
            counts = self.counts[4 * first : 4 * last]
            low = sum_counts(self.counts[: 4 * first])
            high = low + sum_counts(counts)
        data = self.data[low * self.entry_size : high * self.entry_size]
        return replace(self, data=data, start=self.start + first, counts=counts)


Arrays = dict[str, list[TokenArray]]  # Each array's pieces, in order.


def sum_counts(counts: bytes) -> int:
    return sum(struct.unpack(f"<{len(counts) // 4}I", counts))


def clip(pieces: list[TokenArray], start: int, end: int) -> list[TokenArray]:
    return [piece.clipped(start, end) for piece in pieces if max(start, piece.start) < min(end, piece.end)]


def numpy_for(use: str) -> Any:
    """The module, which the core install leaves out."""
    try:
        import numpy
    except ImportError:
        raise SetupError(f"{use} needs numpy. Run: pip install numpy") from None
    return numpy


def expand_arrays(arrays: Arrays, length: int, parent: dict[str, Any], shared: int) -> dict[str, Any]:
    """The numpy arrays of a row of `length` tokens. The first `shared` are those of a row whose arrays are `parent`."""
    numpy = numpy_for(f"these rows have {' and '.join(arrays)}, which")

    def entries(piece: TokenArray) -> Any:
        return numpy.frombuffer(piece.data, "u1" if piece.narrow else piece.dtype).reshape(-1, *piece.shape)

    expanded = {}
    for name, pieces in arrays.items():
        first = pieces[0]
        if first.counts is not None:
            expanded[name] = numpy.concatenate([entries(piece) for piece in pieces], dtype=first.dtype)
            counts = expanded[name + COUNTS] = numpy.zeros(length, "<i4")
            for piece in pieces:
                counts[piece.start : piece.end] = numpy.frombuffer(piece.counts or b"", "<i4")
            continue
        whole = expanded[name] = numpy.zeros((length, *first.shape), first.dtype)
        if first.covers_prompt and name in parent:
            whole[:shared] = parent[name][:shared]
        for piece in pieces:
            whole[piece.start : piece.end] = entries(piece)
        if first.covers_prompt and (end := pieces[-1].end):  # No forward pass has read the last sampled token.
            whole[end:] = whole[end - 1]
    return expanded
