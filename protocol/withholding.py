"""Keeps what looks like a credential out of the folders that people share: an eval's, and a recording."""

import re
from collections.abc import Iterator
from typing import Any

from .redaction import SHORTEST_IN_ERROR, SHORTEST_IN_SETTING

WITHHELD = "<withheld>"  # The mark in an eval's folder. A resume asks again for each setting that holds it.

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


def _names_a_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)
