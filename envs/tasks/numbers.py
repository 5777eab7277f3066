"""Undoes a spreadsheet's formatting of a column of numbers."""

import re
from decimal import Decimal

from .damage import ROUNDED, is_damaged

_TYPOGRAPHY = str.maketrans("０１２３４５６７８９．，－−–\xa0\u202f\u2009’", "0123456789.,---\xa0\xa0\xa0'")
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_GROUPED = re.compile(
    r"[1-9]\d{0,2}(?:([,\xa0'])\d{3}(?:\1\d{3})*|(?:,\d\d)+,\d{3})(\.\d+)?", re.ASCII
)  # Also 1,23,456.
_DECIMAL_COMMA = re.compile(r"(\d+|[1-9]\d{0,2}([.\xa0]\d{3})+)(,\d+)?(E[-+]\d\d)?", re.ASCII)
_EXPONENT = re.compile(r"\d(\.\d+)?E(\+\d\d|-0\d)", re.ASCII)  # People and Python write a small e.
_NEGATIVE = re.compile(r"-(.+)|(.+)-|\((.+)\)")


def plain_numbers(cells: list[str], delimiter: str) -> list[str] | None:
    """The column without its formatting, or None if any cell is text. Empty and damaged cells stay as they are."""
    texts = {cell: cell.strip().translate(_TYPOGRAPHY) for cell in cells if cell.strip() and not is_damaged(cell)}
    if all(text.startswith("(") for text in texts.values()):  # The labels of choices: (1), (2).
        return None
    for decimal_comma in (False,) if delimiter == "," else (False, True):
        numbers = {cell: _number(text, decimal_comma) for cell, text in texts.items()}
        if all(numbers.values()):
            return [numbers.get(cell) or cell for cell in cells]
    return None


def _number(text: str, decimal_comma: bool) -> str | None:
    sign = ""
    if negative := _NEGATIVE.fullmatch(text):
        sign, text = "-", negative[1] or negative[2] or negative[3]
    if decimal_comma:
        if not _DECIMAL_COMMA.fullmatch(text):
            return None
        text = re.sub("[.\xa0]", "", text).replace(",", ".")
    elif _GROUPED.fullmatch(text):
        text = re.sub("[,\xa0']", "", text)
    if not _PLAIN.fullmatch(text) or (sign and text[0] in "+-"):
        return None
    if _EXPONENT.fullmatch(text) and not ROUNDED.fullmatch(text):
        text = format(Decimal(text).normalize(), "f")
    return sign + text
