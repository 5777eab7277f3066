"""Keeps secrets out of an eval's folder, which people share."""

import re
from collections.abc import Iterator
from typing import Any

WITHHELD = "<withheld>"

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


def _names_a_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def redact_text(text: str, key: str | None = None) -> str:
    """Without `key`, credentials in URLs, or anything shaped like a well-known key."""
    if key and len(key) >= 8:  # Shorter ones are placeholders such as "EMPTY", and would match ordinary words.
        text = text.replace(key, WITHHELD)
    text = _USERINFO.sub(WITHHELD, text)
    text = _QUERY_VALUE.sub(lambda found: f"{found[1]}={WITHHELD}" if _names_a_secret(found[1]) else found[0], text)
    return _KEY_SHAPED.sub(WITHHELD, text)


def redact(value: Any, key: str | None = None, *, secret: bool = False) -> Any:
    """Settings, as `redact_text` leaves them, and without any text that is kept under a secret's name."""
    if isinstance(value, dict):
        return {name: redact(item, key, secret=secret or _names_a_secret(str(name))) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, key, secret=secret) for item in value]
    if isinstance(value, str):
        return WITHHELD if secret and value else redact_text(value, key)
    return value


def withheld(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The path to each setting that lost something to `redact`."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from withheld(item, (*path, name))
    elif isinstance(value, list | str) and WITHHELD in str(value):
        yield path
