"""Keeps secrets out of errors, logs, model replies and stored settings."""

import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any

REDACTED = "[redacted]"
WITHHELD = "<withheld>"  # The mark in an eval's folder. A resume asks again for each setting that holds it.

# The shortest secret that is replaced. Placeholder keys such as "EMPTY" are also words, and replacing a word
# corrupts a reply or a setting, while it only blurs an error.
SHORTEST_IN_ERROR = 4
SHORTEST_IN_SETTING = 8
SHORTEST_IN_REPLY = 12
MAX_REMEMBERED = 256

_SECRET_WORDS = (
    r"key|apikey|token|secret|password|passwd|passphrase|credentials?|auth|authorization|cookie|signature|sig"
)
_SECRET_NAME = re.compile(rf"(^|[^a-z])({_SECRET_WORDS})s?$")
# These end like a secret's name, but name a column or a piece of the vocabulary.
_HARMLESS_NAME = re.compile(
    r"(^|[^a-z])((answer|question|prompt|problem|input|output|label|text|sort|cache).key"
    r"|(bos|eos|pad|stop|end|start|think|special).token)s?$"
)
_USERINFO = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY_VALUE = re.compile(r"(?<=[?&])([\w.-]+)=([^&\s#]+)")
_KEY_SHAPED = re.compile(r"\b(sk-|hf_|ghp_)[\w-]{20,}|(?<=Bearer )[\w.~+/=-]{8,}")

_remembered: dict[str, None] = {}  # The most recently used come last.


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
    return text


def reply_redacted(data: bytes, secrets: Iterable[str]) -> bytes:
    for secret in _longest_first(secrets, SHORTEST_IN_REPLY):
        data = data.replace(secret.encode(), REDACTED.encode())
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


def withhold_text(text: str, key: str | None, shortest: int = SHORTEST_IN_ERROR) -> str:
    """Text for an eval's folder, which people share: without `key`, credentials in URLs, or well-known key formats."""
    if key and len(key) >= shortest:
        text = text.replace(key, WITHHELD)
    text = _USERINFO.sub(WITHHELD, text)
    text = _QUERY_VALUE.sub(lambda found: f"{found[1]}={WITHHELD}" if _names_a_secret(found[1]) else found[0], text)
    return _KEY_SHAPED.sub(WITHHELD, text)


def withhold(value: Any, key: str | None = None, *, secret: bool = False) -> Any:
    """Settings for an eval's folder. Text under a secret's name is withheld whole, and other text in part."""
    if isinstance(value, dict):
        return {name: withhold(item, key, secret=secret or _names_a_secret(str(name))) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [withhold(item, key, secret=secret) for item in value]
    if isinstance(value, str):
        return WITHHELD if secret and value else withhold_text(value, key, SHORTEST_IN_SETTING)
    return value


def withheld(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The path to each setting that `withhold` changed."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from withheld(item, (*path, name))
    elif isinstance(value, list | str) and WITHHELD in str(value):
        yield path


def _longest_first(secrets: Iterable[str | None], shortest: int) -> list[str]:
    """One secret may contain another, and replacing the shorter first would leave the rest of the longer."""
    return sorted((secret for secret in secrets if secret and len(secret) >= shortest), key=len, reverse=True)


def _names_a_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)
