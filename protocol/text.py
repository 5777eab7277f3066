"""Decodes the files that users write: task files, settings and keys."""

import math
import re
import tomllib
from typing import Any

WINDOWS_1252 = "cp1252"

_ENCODINGS = ["utf_8", "utf_16", "utf_32"]  # charset-normalizer takes 16 and 32 only with a mark.
# ASCII in these is also valid UTF-8, so they are offered only for a file whose first character has a NUL byte.
_WIDE_ENCODINGS = ["utf_32", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]


def decode_text(data: bytes, code_page: str = WINDOWS_1252) -> tuple[str, str]:
    """A file's text, with LF line ends, and its encoding. Raises ValueError if no supported encoding fits."""
    from charset_normalizer import from_bytes  # Here, so that importing a client stays quick.

    # The library rates code, LaTeX and repeated rows as noise. So no rating rejects an encoding or outranks UTF-8.
    matches = from_bytes(
        data,
        cp_isolation=_WIDE_ENCODINGS if 0 in data[:2] else [*_ENCODINGS, code_page],
        threshold=math.inf,
        preemptive_behaviour=False,  # A task may quote `charset=...`.
    )
    match = max(matches, key=lambda match: match.encoding == "utf_8", default=None)
    if match is None:
        raise ValueError("it is not UTF-8 text")
    text = str(match)
    return re.sub(r"\r+\n|\r", "\n", text) if "\r" in text else text, match.encoding


def parse_toml(data: bytes, *, ascii_values: bool = False) -> dict[str, Any]:
    """Raises ValueError. With `ascii_values` no value can be misread, so any code page and no-break spaces pass."""
    text, encoding = decode_text(data, "latin_1" if ascii_values else WINDOWS_1252)  # Latin-1 takes any byte.
    if encoding == WINDOWS_1252:
        raise ValueError("it is not UTF-8 text")
    return tomllib.loads(text.replace("\N{NO-BREAK SPACE}", " ") if ascii_values else text)
