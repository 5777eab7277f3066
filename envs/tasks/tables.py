"""Reads CSV and TSV, as spreadsheets save them."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import structlog

from ...protocol.errors import SetupError
from .maker import BadRow, TaskMaker, TaskRow, plain_name

log = structlog.get_logger()

Record = tuple[int, list[str] | BadRow]  # With the line that it starts on.

HEADER_WITHIN = 30  # Rows. Titles and notes may stand above the header.
TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
TYPOGRAPHY = str.maketrans("０１２３４５６７８９．，－−–", "0123456789.,---", "\xa0\u202f\u2009")
COMMA_NUMBER = re.compile(r"-?(\d+|\d{1,3}(\.\d{3})+)(,\d+)?")
GROUPED_NUMBER = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


def table_rows(name: str, text: str, maker: TaskMaker, delimiters: str) -> Iterator[TaskRow]:
    csv.field_size_limit(2**30)
    delimiter, header_line, header = _find_header(text, maker, delimiters)
    names = [plain_name(cell) for cell in header]
    for column in maker.layout(tuple(header)).values():
        if names.count(plain_name(column)) > 1:
            raise SetupError(f"{name}:{header_line}: two columns are called {column!r}. Rename one.")
    records = list(_records(text, delimiter, header_line))
    if delimiter == "\t" and any(isinstance(cells, BadRow) for _, cells in records):
        # Many programs write TSV with no quoting, so that a quote is an ordinary character.
        unquoted = list(_records(text, delimiter, header_line, csv.QUOTE_NONE))
        if all(isinstance(cells, list) and len(cells) == len(header) for _, cells in unquoted):
            records = unquoted
    layout = maker.layout(tuple(header))
    rows = list(_rows(name, header, records[1:], delimiter))
    whole = [row.value for row in rows if isinstance(row.value, dict)]
    if len(whole) > 1 and rows[-1].value is whole[-1] and TOTAL.fullmatch(whole[-1].get(layout.get("prompt"), "")):
        log.warning("the last row is a total, not a task, so it was left out", row=rows.pop().place)
    if (column := layout.get("answer")) not in header:
        return iter(rows)
    decimal_comma = delimiter != "," and _uses_decimal_comma([row[column] for row in whole], delimiter)
    if decimal_comma:
        log.warning("answers were read with a decimal comma, so 3,5 is 3.5", file=name)
    return (_with_plain_number(row, column, decimal_comma) for row in rows)


def _rows(name: str, header: list[str], records: list[Record], delimiter: str) -> Iterator[TaskRow]:
    names = [plain_name(cell) for cell in header]
    width = max((index + 1 for index, cell in enumerate(header) if cell), default=0)
    for line, cells in records:
        if isinstance(cells, BadRow):
            yield TaskRow(f"{name}:{line}", cells)
        elif any(cells[len(header) :]) or (width == 1 and any(cells[1:])):
            problem = (
                f"{len(cells)} cells, but the header has {width}. Put quotes around text that holds {delimiter!r}."
            )
            yield TaskRow(f"{name}:{line}", BadRow(problem))
        elif [plain_name(cell[:200]) for cell in cells] != names:  # Joined files repeat the header.
            yield TaskRow(
                f"{name}:{line}", dict(itertools.zip_longest(header, cells[: len(header)], fillvalue="")), True
            )


def _find_header(text: str, maker: TaskMaker, delimiters: str) -> tuple[str, int, list[str]]:
    """The first row that names the task's fields, by whichever delimiter. Failing that, the likeliest."""
    head = text[: 2**20]
    found = [
        (delimiter, line, cells)
        for delimiter in delimiters
        for line, cells in itertools.islice(_records(head, delimiter, 1), HEADER_WITHIN)
        if isinstance(cells, list)
    ]

    def rank(candidate: tuple[str, int, list[str]]) -> tuple[int, ...]:
        _, line, cells = candidate
        return maker.fits(cells), len(maker.layout(tuple(cells))), -line, len(cells)

    return max(found, key=rank, default=(delimiters[0], 1, []))


def _records(text: str, delimiter: str, first_line: int, quoting: Any = csv.QUOTE_MINIMAL) -> Iterator[Record]:
    """The rows that are not blank, each with the line that it starts on."""
    lines = itertools.islice(io.StringIO(text, newline="\n"), first_line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    while True:
        line = first_line + reader.line_num
        try:
            # Space around a one-line cell is padding. In a longer one it may be indentation.
            cells = [cell if "\n" in cell else cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error:
            yield line, BadRow('a quote is not closed where its cell ends. Inside quoted text, write a quote as "".')
        else:
            if any(cells):
                yield line, cells


def _uses_decimal_comma(answers: list[str], delimiter: str) -> bool:
    """Some answer makes sense only that way, and no number contradicts it. `3,5` could also be a list of two."""
    numbers = [text for answer in answers if re.fullmatch(r"-?\d[\d.,]*", text := answer.translate(TYPOGRAPHY))]
    if not all(COMMA_NUMBER.fullmatch(number) for number in numbers):
        return False
    telling = [number for number in numbers if "," in number and not GROUPED_NUMBER.fullmatch(number)]
    return bool(telling) and (delimiter == ";" or len(numbers) == len(answers))


def _with_plain_number(row: TaskRow, column: str, decimal_comma: bool) -> TaskRow:
    """Undo a spreadsheet's formatting of a numeric answer, which no reply would ever match."""
    if isinstance(row.value, BadRow):
        return row
    text = row.value[column].translate(TYPOGRAPHY)
    if re.fullmatch(r"\(\d+(\.\d+)?\)", text):
        problem = f"the answer {text} may be an accountant's negative number. Write -{text[1:-1]} or {text[1:-1]}."
        return TaskRow(row.place, BadRow(problem))
    if re.fullmatch(r"\d[\d.,]*-", text):
        text = "-" + text[:-1]
    if decimal_comma and COMMA_NUMBER.fullmatch(text):
        text = text.replace(".", "").replace(",", ".")
    elif GROUPED_NUMBER.fullmatch(text):
        text = text.replace(",", "")
    elif re.fullmatch(r"-?\d(\.\d+)?E[+-]\d\d", text, re.IGNORECASE):
        text = format(Decimal(text).normalize(), "f")
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        row.value[column] = text
    return row
