"""Recognises values that a spreadsheet or a wrong encoding has destroyed. Nothing can restore them, so they stay."""

import re

MAX_CELL = 32_767  # Characters. Excel cuts a longer cell.

# A spreadsheet shows a number of 12 digits or more with 6 at most.
ROUNDED = re.compile(r"-?\d([.,]\d{1,5})?E\+(1[1-9]|[2-9]\d|\d{3})")
_MONTH = r"(?i:jan|feb|fév|mar|mär|mrz|apr|avr|abr|ma[yi]|jun|jul|aug|ago|sept?|o[ck]t|nov|de[cz]|déc|dic|ene)\.?"
_DATE = "a date, which a spreadsheet makes of text such as 1/2 or 1-2"
_DAMAGE = {
    "a spreadsheet's error value": re.compile(
        r"#(N/A|N/D|NV|N/B|Н/Д|GETTING_DATA|[¡¿]?[A-ZÀ-Я/]{3,}0?[!?])|#{5,}|Err:\d{3}"
    ),
    "a formula, not its result": re.compile(r'=([A-Z]{2,}\(.*\)|".*"|\$?[A-Z]{1,2}\$?\d+([-+*/&].+)?)'),
    _DATE: re.compile(rf"\d\d?(-|\. ?){_MONTH}(-\d\d)?|{_MONTH}-\d\d|\d\d?月\d\d?日"),
    "a long number that a spreadsheet rounded": re.compile(rf"{ROUNDED.pattern}|-?[1-9]\d{{12}}(?!00)\d\d0{{2,}}"),
}
_ANY_DAMAGE = re.compile("|".join(f"(?:{pattern.pattern})" for pattern in _DAMAGE.values()))
_FULL_DATE = re.compile(
    r"(\d\d?([/.-])\d\d?\2\d{4}|\d\d?/\d\d?/\d\d|\d{4}([/-])\d\d?\3\d\d?)([ T]0?0:00(:00)?)?|\d\d?:\d\d:00( [AP]M)?"
)
_GARBLED = re.compile("\ufffd|Ã[\xa0-\xbf—]|Â[\xa0-\xbf]|â[€ˆ‰][^\0-\x7f]")  # UTF-8 that was read as Windows-1252.


def is_damaged(text: str) -> bool:
    return len(text) < 100 and bool(_ANY_DAMAGE.fullmatch(text.strip()))


def is_full_date(text: str) -> bool:
    """Whether it is a whole date or time. That is damage only in a column that mostly holds other things."""
    return bool(_FULL_DATE.fullmatch(text))


def damage_of(text: str) -> str | None:
    """Words that complete "it looks like ...", or None for a sound value."""
    if is_damaged(text):
        return next(kind for kind, pattern in _DAMAGE.items() if pattern.fullmatch(text.strip()))
    if len(text) == MAX_CELL:
        return f"text that a spreadsheet cut at {MAX_CELL:,} characters"
    if not text.isascii() and _GARBLED.search(text):
        return "text that was saved in the wrong encoding"
    return None
