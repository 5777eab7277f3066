"""msgpack and JSON that carry whatever a model or a tool produces.

msgspec does the usual case fast, but refuses lone surrogates and, in msgpack, integers past 64 bits.
Those take a slower path through `msgpack` and `json`.
"""

import json
from functools import cache
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

BIG_INT = 1  # The msgpack extension type: two's complement, little-endian.


class EncodeError(ValueError):
    """A value has no form on the wire."""


class DecodeError(ValueError):
    """Bytes are malformed, or not of the expected type."""


def _simplify(value: Any) -> Any:
    """Reduce numpy values, tensors, pydantic models and subclasses of plain types, without importing them."""
    if isinstance(value, msgspec.Raw):  # JSON, which only the slower path asks about.
        return json.loads(bytes(value))
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "__fspath__"):
        return value.__fspath__()
    for plain in (str, int, float):
        if isinstance(value, plain):
            return plain(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be encoded; use numbers, text, lists and dicts")


def _pack_big_int(value: int) -> Any:
    import msgpack

    return msgpack.ExtType(BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))


def _unpack_extension(code: int, data: Any) -> int:
    if code != BIG_INT:
        raise ValueError(f"unknown msgpack extension type {code}")
    return int.from_bytes(data, "little", signed=True)


_pack = msgspec.msgpack.Encoder(enc_hook=_simplify).encode
_to_json = msgspec.json.Encoder(enc_hook=_simplify).encode
_UNENCODABLE = (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError)


@cache
def _msgpack_decoder(kind: Any) -> msgspec.msgpack.Decoder:
    return msgspec.msgpack.Decoder(kind, ext_hook=_unpack_extension)


@cache
def _json_decoder(kind: Any) -> msgspec.json.Decoder:
    return msgspec.json.Decoder(kind)


def prepare_unpack(kind: Any) -> None:
    """Build the decoder for `kind` now, so that processes that are forked later share it."""
    _msgpack_decoder(kind)


def prepare_from_json(kind: Any) -> None:
    _json_decoder(kind)


def pack(value: Any) -> bytes:
    try:
        try:
            return _pack(value)
        except (UnicodeEncodeError, OverflowError):
            import msgpack

            plain = msgspec.to_builtins(value, builtin_types=(bytes, bytearray, memoryview), enc_hook=_simplify)
            return msgpack.Packer(unicode_errors="surrogatepass", default=_pack_big_int).pack(plain)
    except _UNENCODABLE as error:
        raise EncodeError(str(error)) from None


def unpack(data: Any, kind: type[T] | Any = Any) -> T:
    try:
        try:
            return _msgpack_decoder(kind).decode(data)
        except msgspec.ValidationError:
            raise
        except (UnicodeDecodeError, msgspec.DecodeError):
            _msgpack_decoder(msgspec.Raw).decode(data)  # Checks all but the text, so it raises for any other fault.
            import msgpack

            plain = msgpack.unpackb(
                data, unicode_errors="surrogatepass", ext_hook=_unpack_extension, strict_map_key=False
            )
            return msgspec.convert(plain, kind)
    except RecursionError:
        raise DecodeError("values are nested too deeply") from None
    except (ValueError, TypeError, OverflowError, msgspec.DecodeError) as error:
        raise DecodeError(str(error) or type(error).__name__) from None


def to_json(value: Any) -> bytes:
    """One line of UTF-8 JSON. Bytes become base64."""
    try:
        try:
            return _to_json(value)
        except (UnicodeEncodeError, TypeError):
            plain = _with_text_keys(msgspec.to_builtins(value, enc_hook=_simplify))
            # Reading NaN back as null matches the fast path: NaN is not JSON.
            finite = json.loads(json.dumps(plain), parse_constant=lambda _: None)
            return json.dumps(finite, separators=(",", ":")).encode()
    except _UNENCODABLE as error:
        raise EncodeError(str(error)) from None


def _with_text_keys(value: Any) -> Any:
    """msgpack takes any key, such as a grid's (row, column), and JSON only text."""
    if isinstance(value, dict):
        return {key if isinstance(key, str) else json.dumps(key): _with_text_keys(each) for key, each in value.items()}
    return [_with_text_keys(each) for each in value] if isinstance(value, list | tuple) else value


def from_json(data: bytes | str, kind: type[T] | Any = Any) -> T:
    """Also reads lone surrogates, NaN and Infinity, which engines written in Python send."""
    try:
        try:
            return _json_decoder(kind).decode(data)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeError):
            return msgspec.convert(json.loads(data), kind)
    except RecursionError:
        raise DecodeError("values are nested too deeply") from None
    except (ValueError, TypeError, OverflowError, msgspec.DecodeError) as error:
        raise DecodeError(str(error)) from None
