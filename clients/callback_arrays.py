"""The arrays in a generate function's result, as they travel."""

from collections.abc import Mapping
from typing import Any

import numpy

from ..protocol.arrays import COUNTS, ROUTED_EXPERTS, SAMPLING_MASK, TokenArray


def pack_arrays(arrays: Mapping[str, Any], prompt: int, sampled: int, covered: int) -> dict[str, TokenArray]:
    """`prompt` and `sampled` count tokens. The worker has the first `covered` positions, and checks the lengths."""
    pieces = {}
    for name, values in arrays.items():
        if values is None or (name.endswith(COUNTS) and name.removesuffix(COUNTS) in arrays):
            continue
        counts = arrays.get(name + COUNTS)
        if counts is None and name == SAMPLING_MASK:
            counts = [len(mask) for mask in values]
            values = numpy.concatenate([_as_numpy(mask) for mask in values]).astype("<i4") if counts else []
        values = _as_numpy(values)
        piece = TokenArray(values.dtype.str, values.shape[1:], b"", prompt)
        if counts is not None:
            piece.counts = _as_numpy(counts).astype("<i4").tobytes()
        elif name == ROUTED_EXPERTS or (len(values) != sampled and 0 <= prompt + sampled - len(values) <= 1):
            piece.covers_prompt, piece.start = True, min(covered, len(values))
            values = values[covered:]
        if (
            values.dtype.kind in "iu"
            and values.itemsize > 1
            and numpy.array_equal(values, narrow := values.astype("u1"))
        ):
            values, piece.narrow = narrow, True
        piece.data = values.tobytes()
        pieces[name] = piece
    return pieces


def _as_numpy(values: Any) -> Any:
    if hasattr(values, "detach"):  # A tensor, perhaps on a GPU.
        values = values.detach().cpu()
        values = values.float() if "bfloat16" in str(values.dtype) else values  # numpy has no such type.
    array = numpy.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"an array must hold numbers, not {array.dtype}")
    return array.astype(array.dtype.newbyteorder("<"), copy=False)
