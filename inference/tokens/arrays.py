"""Routed experts and sampling masks: how engines are asked for them and send them, and the checks on any array."""

import ast
import binascii
import re
import struct
from collections.abc import Collection
from itertools import chain
from typing import Any

from msgspec.structs import replace

from ...protocol.arrays import ARRAY_FLAGS, COUNTS, ROUTED_EXPERTS, SAMPLING_MASK, Arrays, TokenArray, sum_counts
from ...protocol.tokens import pack_ids
from ..call import Settings
from ..discovery import EngineInfo
from ..faults import ModelFailure

_VLLM_START, _SGLANG_START = "routed_experts_prompt_start", "routed_experts_start_len"
ARRAY_SETTINGS = (*ARRAY_FLAGS, _VLLM_START, _SGLANG_START)

_DTYPE = re.compile(r"\|[biu]1|<[iuf][248]")
_DTYPES = {"uint8": "|u1", "int8": "|i1", "uint16": "<u2", "int16": "<i2", "int32": "<i4", "int64": "<i8"}
_NPY = b"\x93NUMPY\x01\x00"
_FIXES = {
    ROUTED_EXPERTS: "Start vLLM or SGLang with --enable-return-routed-experts, and call it without sglang-router",
    SAMPLING_MASK: "Set top_k, and use engine='sglang-native', or 'vllm-native' on a vLLM with --return-sampling-mask",
}


def in_engines_terms(settings: Settings, engine: EngineInfo, start: int = 0) -> Settings:
    """Settings that ask for arrays as the engine wants it, with routing from position `start` on."""
    if not start and settings.keys().isdisjoint(ARRAY_SETTINGS):
        return settings
    own = {name: value for name, value in settings.items() if name not in ARRAY_SETTINGS}
    if engine.is_vllm:  # Its command line decides what it sends.
        return own | {_VLLM_START: start} if start else own
    if engine.is_sglang or engine.kind is None:
        own |= {flag: True for flag in ARRAY_FLAGS if settings.get(flag)}
        if start and engine.is_sglang and own.get("return_routed_experts"):
            own[_SGLANG_START] = start
    return own


def read_routing(sent: Any, length: int, start: int, earlier: TokenArray | None) -> TokenArray:
    """An engine's routing for the first `length` tokens, which it was asked to give from position `start` on."""
    try:
        if isinstance(sent, dict):  # The vLLM of prime-rl.
            dtype, (count, *shape) = _DTYPES[sent.get("dtype", "uint8")], sent["shape"]
            data = binascii.a2b_base64(sent["data"])
            return TokenArray(dtype, tuple(map(int, shape)), data, int(sent.get("start") or 0), covers_prompt=True)
        data = binascii.a2b_base64(sent)
        if data.startswith(_NPY):
            dtype, (count, *shape), data = _read_npy(data)
        else:  # SGLang's is flat, so only its size tells the width of an entry.
            width = earlier.shape[0] if earlier else len(data) // 4 // max(length - start, 1)
            dtype, shape = "<i4", [width]
            count = len(data) // 4 // width
        # An engine or a router that does not know the setting for the start gives every position.
        start = 0 if count == length else start
        return _narrowed(TokenArray(dtype, tuple(map(int, shape)), data, start, covers_prompt=True))
    except (ArithmeticError, LookupError, SyntaxError, TypeError, ValueError, struct.error):
        raise _wrong(ROUTED_EXPERTS, "cannot be read") from None


def _read_npy(data: bytes) -> tuple[str, tuple[int, ...], bytes]:
    """Without numpy, which the chat route does not need."""
    end = len(_NPY) + 2 + struct.unpack_from("<H", data, len(_NPY))[0]
    header = ast.literal_eval(data[len(_NPY) + 2 : end].decode())
    if header["fortran_order"]:
        raise ValueError("its entries are not contiguous")
    return str(header["descr"]), header["shape"], data[end:]


def _narrowed(piece: TokenArray) -> TokenArray:
    """Most models have at most 256 experts, which then take a quarter of the room."""
    if piece.dtype == "<i4" and len(piece.data) % 4 == 0:
        low = piece.data[::4]
        if piece.data.count(0) - low.count(0) == 3 * len(low):
            return replace(piece, data=low, narrow=True)
    return piece


def read_masks(masks: list[Any], start: int) -> TokenArray:
    """`masks` has the ids that each token was sampled from."""
    try:
        counts = pack_ids([len(mask) for mask in masks])
        return TokenArray("<i4", (), pack_ids(list(chain.from_iterable(masks))), start, counts)
    except (TypeError, struct.error):
        raise _wrong(SAMPLING_MASK, "is not a list of ids for each token") from None


def aligned(pieces: dict[str, TokenArray], prompt: int, sampled: int, covered: int) -> Arrays:
    """A call's arrays, without the first `covered` positions. Raises unless each has every entry that it should."""
    end = prompt + sampled
    for name, piece in pieces.items():
        if not _is_whole(piece) or name.endswith(COUNTS):
            raise _wrong(name, f"has {len(piece.data)} bytes, which do not make whole entries of {_layout(piece)}")
        if piece.covers_prompt:
            fits = 0 <= piece.start <= covered and piece.end in (end - 1, end) and piece.counts is None
        else:
            fits = (piece.start, piece.end) == (prompt, end)
        if not fits:
            wanted = f"{covered} to {end - 1}" if piece.covers_prompt else f"{prompt} to {end}"
            raise _wrong(name, f"covers positions {piece.start} to {piece.end}, but should cover {wanted}")
    return {name: [piece.clipped(covered, end)] for name, piece in pieces.items()}


def _is_whole(piece: TokenArray) -> bool:
    if not _DTYPE.fullmatch(piece.dtype) or min(piece.shape, default=1) < 1:
        return False
    if piece.counts is None:
        return len(piece.data) % piece.entry_size == 0
    return len(piece.counts) % 4 == 0 and sum_counts(piece.counts) * piece.entry_size == len(piece.data)


def check_asked_for(arrays: Collection[str], settings: Settings) -> None:
    for flag, name in ARRAY_FLAGS.items():
        if settings.get(flag) and name not in arrays:
            fix = f"{_FIXES[name]}. A generate function gives it in its result's fourth item"
            raise _wrong(name, f"was asked for, and did not come. {fix}")


def check_like(arrays: Arrays, earlier: Arrays) -> None:
    """Raises unless a call has the arrays of the calls before it, in the same form."""
    for name, pieces in earlier.items():
        if name not in arrays:
            raise missing_in_part(name)
        if (before := _layout(pieces[0])) != (now := _layout(arrays[name][0])):
            raise _wrong(name, f"had entries of {before}, and now has entries of {now}")


def _layout(piece: TokenArray) -> str:
    kind = " (ragged)" if piece.counts is not None else " (prompt included)" if piece.covers_prompt else ""
    return f"type {piece.dtype:.20} and shape {list(piece.shape)}{kind}"


def missing_in_part(name: str) -> ModelFailure:
    return _wrong(name, "came with some calls of a rollout, and not with others. Start all engines alike")


def _wrong(name: str, what: str) -> ModelFailure:
    return ModelFailure(f"the array {name:.80} {what}", "model_tokens")
