"""Reads CSV and TSV, as spreadsheets save them."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

import structlog

from ...protocol.errors import SetupError
from .maker import BadRow, TaskMaker, TaskRow, plain_name
from .numbers import plain_numbers

log = structlog.get_logger()

Record = tuple[int, list[str] | BadRow]  # With the line that it starts on.

HEADER_WITHIN = 30  # Rows. Titles and notes may stand above the header.
TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
CHANGES_SHOWN = 5


def table_rows(name: str, text: str, maker: TaskMaker, delimiters: str) -> Iterator[TaskRow]:
    csv.field_size_limit(2**30)
    delimiter, header_line, header = _find_header(text, maker, delimiters)
    header = [cell.strip() for cell in header]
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
    if (
        len(whole) > 1
        and rows[-1].value is whole[-1]
        and TOTAL.fullmatch(whole[-1].get(layout.get("prompt"), "").strip())
    ):
        log.warning("the last row is a total, not a task, so it was left out", row=rows.pop().place)
    for column in maker.number_columns(tuple(header)):
        _undo_formatting([row for row in rows if isinstance(row.value, dict)], column, delimiter)
    return iter(rows)


def _undo_formatting(rows: list[TaskRow], column: str, delimiter: str) -> None:
    """No reply would match a formatted number. But beside text, `100,200` may be two roots and `(3)` a label."""
    numbers = plain_numbers([row.value[column] for row in rows], delimiter)
    if numbers is None:
        _warn_of_stray_text(rows, column, delimiter)
        return
    changes = []
    for row, number in zip(rows, numbers, strict=True):
        if number != row.value[column].strip():
            changes.append(f"{row.place}: {row.value[column]!r:.40} became {number:.40}")
        row.value[column] = number
    if changes:
        more = f"; and {len(changes) - CHANGES_SHOWN} more" if len(changes) > CHANGES_SHOWN else ""
        log.warning(
            f"the column {column!r} holds only numbers, so their formatting was undone. "
            f"{'; '.join(changes[:CHANGES_SHOWN])}{more}. To keep them as typed, save the tasks as JSON Lines."
        )


def _warn_of_stray_text(rows: list[TaskRow], column: str, delimiter: str) -> None:
    """A note such as `n/a` in a long column of formatted numbers keeps all of them formatted."""
    texts = [row for row in rows if not re.fullmatch(r"[-−(]?\d[\d.,\s]*[-)]?|", row.value[column])]
    if 0 < 10 * len(texts) <= len(rows):
        places = {row.place for row in texts}
        cells = [row.value[column] for row in rows if row.place not in places]
        if plain_numbers(cells, delimiter) not in (None, cells):
            log.warning(
                f"{texts[0].place}: {texts[0].value[column]!r:.40} is text, so the formatted numbers in the column "
                f"{column!r} stay as typed. If they are plain numbers, remove their formatting."
            )


def _rows(name: str, header: list[str], records: list[Record], delimiter: str) -> Iterator[TaskRow]:
    names = [plain_name(cell) for cell in header]
    width = max((index + 1 for index, cell in enumerate(header) if cell), default=0)
    for line, cells in records:
        if isinstance(cells, BadRow):
            yield TaskRow(f"{name}:{line}", cells)
        elif any(map(str.strip, cells[1 if width == 1 else len(header) :])):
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
    typed: list[str] = []  # The lines of the current row.

    def lines() -> Iterator[str]:
        for each in itertools.islice(io.StringIO(text, newline="\n"), first_line - 1, None):
            typed.append(each)
            yield each

    reader = csv.reader(lines(), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    while True:
        line = first_line + reader.line_num
        typed.clear()
        try:
            cells = [_without_padding(cell, typed) for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error:
            yield line, BadRow('a quote is not closed where its cell ends. Inside quoted text, write a quote as "".')
        else:
            if any(map(str.strip, cells)):
                yield line, cells


def _without_padding(cell: str, lines: list[str]) -> str:
    """Space inside quotes is part of the text, such as a line of code's indentation. Other space is padding."""
    if (stripped := cell.strip()) == cell or "\n" in cell:
        return cell
    quoted = '"' + cell.replace('"', '""') + '"'
    return cell if any(quoted in line for line in lines) else stripped
