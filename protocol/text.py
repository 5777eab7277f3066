"""Decodes the files that users write: task files, settings and keys."""

import math
import re
import tomllib
import unicodedata
from typing import Any

WINDOWS_1252 = "cp1252"
MAX_MISTAKES = 50

_ENCODINGS = ["utf_8", "utf_16", "utf_32"]  # charset-normalizer takes 16 and 32 only with a mark.
# ASCII in these is also valid UTF-8, so they are offered only for a file whose first character has a NUL byte.
_WIDE_ENCODINGS = ["utf_32", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]

_PLACE = re.compile(r"(.*) \(at line (\d+), column (\d+)\)", re.DOTALL)
_LOOKALIKES = dict(zip("“”„«»‘’–—−＝，", '"""""\'\'---=,', strict=True))
_DROPPED = "dropped-table"  # Stands in for a broken header, so that its keys do not join the table above.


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


class BadToml(ValueError):
    """A file's syntax mistakes, one a line. `readable` holds the settings of its other lines."""

    def __init__(self, mistakes: list[str], readable: dict[str, Any]) -> None:
        super().__init__("\n".join(mistakes))
        self.readable = readable


def parse_toml(data: bytes, *, ascii_values: bool = False) -> dict[str, Any]:
    """Raises ValueError. With `ascii_values` no value can be misread, so any code page and no-break spaces pass."""
    text, encoding = decode_text(data, "latin_1" if ascii_values else WINDOWS_1252)  # Latin-1 takes any byte.
    if encoding == WINDOWS_1252:
        raise ValueError("it is not UTF-8 text")
    lines = (text.replace("\N{NO-BREAK SPACE}", " ") if ascii_values else text).split("\n")
    mistakes: dict[int, str] = {}
    readable: dict[str, Any] = {}
    # tomllib stops at a mistake. So mend or drop that line, and parse again.
    for _ in range(MAX_MISTAKES):
        try:
            readable = tomllib.loads("\n".join(lines) + "\n")
            break
        except tomllib.TOMLDecodeError as error:
            if not (place := _PLACE.fullmatch(str(error))):
                mistakes.setdefault(len(lines), f"{error}. Is a quote or a bracket left open?")
                break
            number, column = int(place[2]), int(place[3])
            line = lines[number - 1]
            cause, mended = _diagnose(line, column)
            mistakes.setdefault(number, f"line {number}, column {column}: {cause or place[1]}")
            if mended is None and not _is_whole_statement(lines, number):
                break  # The lines after it would give false mistakes.
            lines[number - 1] = mended or (f"[{_DROPPED}.{number}]" if line.lstrip().startswith("[") else "")
    if mistakes:
        readable.pop(_DROPPED, None)
        raise BadToml(list(mistakes.values()), readable)
    return readable


def _diagnose(line: str, column: int) -> tuple[str | None, str | None]:
    """The cause of a TOML mistake, if it is a common one, and the line without it, if that is certain."""
    char = line[column - 1 : column]
    if char and (plain := _typed_form(char)) != char:
        name = unicodedata.name(char, "control character").lower()
        fix = "Delete it" if not plain else "Type a plain space" if plain == " " else f"Type {plain}"
        return f"a {name} (U+{ord(char):04X}), as pasted text often has. {fix}.", "".join(map(_typed_form, line)) or " "
    if line.startswith("```"):
        return "a Markdown fence. Delete the line.", None
    if re.search(r"=\s*(True|False|TRUE|FALSE)\s*(#|$)", line):
        return "write true and false in small letters.", None
    if re.fullmatch(r'[^"]*"[^"]*\\[^"]*"\s*', line) and "\\" in line[max(column - 4, 0) : column]:
        return "a backslash starts an escape inside double quotes. Use single quotes.", None
    if re.match(r"\s*[\w.-]+\s*:", line):
        return "write `name = value`, with = in place of the colon.", None
    if re.fullmatch(r"""\s*[\w.-]+\s*=\s*(?!true|false)[^\s"'\[{#]*[A-Za-z/:][^"'\[{]*""", line):
        return "text needs quotes around it.", None
    return None, None


def _typed_form(char: str) -> str:
    """What a keyboard has in place of a character from a word processor or a web page."""
    kind = unicodedata.category(char)
    return " " if kind == "Zs" else "" if kind == "Cf" else _LOOKALIKES.get(char, char)


def _is_whole_statement(lines: list[str], number: int) -> bool:
    """Whether this line neither lies inside a value of several lines nor opens one."""
    try:
        tomllib.loads("\n".join(lines[: number - 1]))
    except tomllib.TOMLDecodeError:
        return False
    value = lines[number - 1].partition("=")[2]
    return value.count("[") <= value.count("]") and value.count("{") <= value.count("}") and '"""' not in value
