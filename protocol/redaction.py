"""Keeps secrets out of errors, logs, prompts, traces and model replies."""

import base64
import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus

import msgspec

from .codec import EncodeError, pack, unpack

T = TypeVar("T")

REDACTED = "[redacted]"

# The shortest secret that is replaced. Placeholder keys such as "EMPTY" are also words, and replacing a word
# corrupts a reply or a setting, while it only blurs an error.
SHORTEST_IN_ERROR = 4
SHORTEST_IN_SETTING = 8
SHORTEST_IN_REPLY = 12
MAX_REMEMBERED = 256

_remembered: dict[str, None] = {}  # The most recently used come last.
_declared: dict[str, str] = {}  # The environment's secrets, by variable.
_declared_forms: list[str] = []  # Each way in which one of those may be written, longest first.


def declare(name: str, value: str) -> None:
    """Add one of the environment's secrets. Unlike a remembered one, it is also kept out of prompts and traces."""
    _declared[name] = value
    if len(value := value.strip()) >= SHORTEST_IN_ERROR:
        _declared_forms[:] = _longest_first({*_declared_forms, *_written_forms(value)}, SHORTEST_IN_ERROR)


def declared() -> dict[str, str]:
    return _declared


def conceal(value: T) -> T:
    """Text, bytes or a record without the declared secrets. A value that holds none is returned itself."""
    return _concealed(value) if _declared_forms else value


def conceal_fields(record: msgspec.Struct, keep: tuple[str, ...]) -> None:
    """`conceal`, in place, for all fields but those in `keep`."""
    if _declared_forms:
        for name in record.__struct_fields__:
            if name not in keep:
                setattr(record, name, _concealed(getattr(record, name)))


def _concealed(value: Any) -> Any:
    if isinstance(value, str):
        for form in _declared_forms:
            if form in value:
                value = value.replace(form, REDACTED)
        return value
    try:
        packed = pack(value)  # Much quicker than a walk, and it reaches into objects of any type.
    except EncodeError:
        return value  # It cannot leave this process either.
    if not any(_raw(form) in packed for form in _declared_forms):
        return value
    if isinstance(value, bytes):
        for form in _declared_forms:
            value = value.replace(_raw(form), REDACTED.encode())
        return value
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.replace(value, **{n: _concealed(getattr(value, n)) for n in value.__struct_fields__})
    if isinstance(value, dict):
        return {_concealed(key): _concealed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_concealed, value))
    return value if isinstance(value, int | float) else _concealed(unpack(packed))


def _written_forms(secret: str) -> Iterator[str]:
    """The secret as it stands in a URL, JSON, a repr or base64, which is how libraries quote it in their errors."""
    data = _raw(secret)
    for form in (secret, json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1], repr(secret)[1:-1]):
        yield from (form, json.dumps(form)[1:-1])  # A log line is JSON, and so escapes it once more.
    yield from (repr(data)[2:-1], quote(data), quote(data, safe=""), quote_plus(data))
    if len(data) >= SHORTEST_IN_REPLY:
        for skipped in range(3):  # In `user:key`, it may start at any place in a group of three bytes.
            yield base64.b64encode(data[skipped : len(data) - (len(data) - skipped) % 3]).decode()
    if "\n" in secret:  # A private key, which a program may print line by line.
        yield from (line.strip() for line in secret.splitlines() if len(line.strip()) >= 40)


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def remember(secrets: Iterable[str | None]) -> None:
    """Add to the secrets that `redacted` and this process's logs leave out."""
    for secret in _longest_first(secrets, SHORTEST_IN_ERROR):
        _remembered.pop(secret, None)
        _remembered[secret] = None
    while len(_remembered) > MAX_REMEMBERED:
        del _remembered[next(iter(_remembered))]


def holds_secret(data: bytes) -> bool:
    return any(secret.encode() in data for secret in _remembered)


def redacted(text: str, secrets: Iterable[str] = _remembered) -> str:
    """An error or a log line without these secrets. Call it before clipping, which could cut a secret in two."""
    for secret in _longest_first(tuple(secrets), SHORTEST_IN_ERROR):  # A copy, since threads log too.
        text = text.replace(secret, REDACTED)
    return conceal(text)


def sought_in_replies(secrets: Iterable[str]) -> list[bytes]:
    return [secret.encode() for secret in _longest_first(secrets, SHORTEST_IN_REPLY)]


def reply_redacted(data: bytes, secrets: list[bytes]) -> bytes:
    """`secrets` comes from `sought_in_replies`."""
    for secret in secrets:
        data = data.replace(secret, REDACTED.encode())
    return data


def json_redacted(data: bytes, secrets: Iterable[str]) -> bytes:
    """JSON that is about to be stored, without these secrets and the remembered ones."""
    for secret in _longest_first((*secrets, *_remembered), SHORTEST_IN_REPLY):
        data = data.replace(json.dumps(secret)[1:-1].encode(), REDACTED.encode())
    return data


def errors_redacted(value: Any, in_error: bool = False) -> Any:
    """A record with its `error` and `errors` fields redacted. The model's prompts and replies stay as they were."""
    if isinstance(value, dict):
        return {key: errors_redacted(item, in_error or key in ("error", "errors")) for key, item in value.items()}
    if isinstance(value, list):
        return [errors_redacted(item, in_error) for item in value]
    return redacted(value) if in_error and isinstance(value, str) else value


def redact_logs() -> None:
    """Redact each log record as it is made, since libraries such as verifiers have handlers of their own."""
    make = logging.getLogRecordFactory()

    def make_redacted(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        try:
            text = logging.Formatter().format(record)  # With the traceback.
        except (TypeError, ValueError):
            return record
        if (safe := redacted(text)) != text:
            record.msg, record.args, record.exc_info, record.exc_text = safe, (), None, None
        return record

    logging.setLogRecordFactory(make_redacted)


def _longest_first(secrets: Iterable[str | None], shortest: int) -> list[str]:
    """One secret may contain another, and replacing the shorter first would leave the rest of the longer."""
    return sorted((secret for secret in secrets if secret and len(secret) >= shortest), key=len, reverse=True)
