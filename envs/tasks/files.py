"""Reads a task file, as people and their programs really save them."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import structlog

from ...protocol.errors import SetupError
from ...protocol.text import WINDOWS_1252, decode_text
from ...protocol.wording import suggest
from ..env import Task
from .hf import dataset_rows, parquet_rows
from .maker import BadRow, MissingColumn, TaskMaker, TaskRow
from .review import Review
from .tables import table_rows

log = structlog.get_logger()

MAX_BYTES = 2**30  # After gunzip.
MAX_REPORTED = 10
FORMATS = "JSON Lines, JSON, CSV or TSV (plain or gzip), or Parquet"


def read_tasks(source: str, maker: TaskMaker) -> list[Task]:
    """Every task of a file or dataset, or a SetupError that lists the broken rows."""
    tasks: list[Task] = []
    problems: list[str] = []
    review = Review(source)
    for place, row, cells in _read_rows(source, maker):
        try:
            if isinstance(row, BadRow):
                raise row
            tasks.append(maker.make(row, cells=cells, warn=partial(review.note, place)))
            review.check(place, tasks[-1], all_fields=cells)
        except BadRow as error:
            if isinstance(error, MissingColumn) and not tasks:
                raise SetupError("\n".join([*problems, f"{place}: {error}"])) from None
            if len(problems) == MAX_REPORTED:
                problems.append("and more. Reading stopped here.")
                break
            problems.append(f"{place}: {error}")
    if problems:
        raise SetupError("\n".join(problems))
    if not tasks:
        raise SetupError(f"{source} holds no tasks")
    review.log_warnings()
    return tasks


def _read_rows(source: str, maker: TaskMaker) -> Iterator[TaskRow]:
    path = Path(source).expanduser()
    if source.startswith("hf:") or path.is_dir():
        return dataset_rows(source)
    data = _read_bytes(path)
    if data.startswith(b"PAR1"):
        return parquet_rows(source, data)
    text = _decode(source, data)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    looks_like_json = re.match(r'\s*(\{\s*"|\[\s*[{"])', text)
    if suffix in (".json", ".jsonl", ".ndjson") or looks_like_json:
        return _json_rows(source, text, maker)
    return table_rows(source, text, maker, "\t,;|" if suffix in (".tsv", ".tab") else ",;\t|")


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            if file.peek(2)[:2] == b"\x1f\x8b":
                data = _read_capped(gzip.GzipFile(fileobj=file))
            else:
                data = None if path.stat().st_size > MAX_BYTES else _read_capped(file)
    except FileNotFoundError:
        hint = suggest(str(path), map(str, path.parent.glob("*")))
        if not hint and not path.suffix and not path.is_absolute() and len(path.parts) <= 2:
            hint = f" For a Hugging Face dataset, write hf:{path}."
        raise SetupError(f"there is no task file {path}.{hint}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SetupError(f"{path} is a damaged or unfinished gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if data is None:
        raise SetupError(f"{path} holds more than {MAX_BYTES >> 20} MiB. Split it, or send tasks with the requests.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise SetupError(f"{path} is a workbook or a zip archive. Save the tasks as {FORMATS}.")
    if data.startswith(b"version https://git-lfs"):
        raise SetupError(f"{path} is a Git LFS pointer, not the data. Run: git lfs pull")
    return data


def _read_capped(file: io.BufferedIOBase) -> bytes | None:
    chunks, size = [], 0
    while chunk := file.read(2**20):
        chunks.append(chunk)
        if (size := size + len(chunk)) > MAX_BYTES:
            return None
    return b"".join(chunks)


def _decode(name: str, data: bytes) -> str:
    try:
        text, encoding = decode_text(data)
    except ValueError as error:
        raise SetupError(f"cannot read {name}: {error}. Save it as UTF-8 {FORMATS}.") from None
    if encoding == WINDOWS_1252:  # Other code pages and damaged UTF-8 also decode as this, so show the result.
        example = next(re.finditer(r"[^\0-\x7f].{0,40}", text))[0]
        log.warning("the task file is not UTF-8, so it was read as Windows-1252", file=name, example=example)
    # Files that were joined with `cat` have a byte order mark at each seam.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").rstrip("\x1a\0")
    if fence := re.match(r"\s*```\w*(?=\n)", text):  # Pasted from a chat.
        text = "\n" * fence[0].count("\n") + text[fence.end() :].rstrip().removesuffix("```")
    return text


_decode_json = json.JSONDecoder(strict=False).raw_decode
_GAP = re.compile(r"(?:[\s,\x1e]+|(?:#|//).*)*")  # Between tasks: space, commas and comment lines.


def _json_rows(name: str, text: str, maker: TaskMaker) -> Iterator[TaskRow]:
    """A list or a stream of values, whatever the file's name says. It is walked by hand for the line numbers."""
    position, line, counted, in_list, first = 0, 1, 0, False, True
    while (position := _skip_gap(text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if text[position] == ("]" if in_list else "["):
            position, in_list = position + 1, not in_list
            continue
        try:
            value, end = _decode_json(text, position)
        except (ValueError, RecursionError) as error:
            one_a_line = not in_list and not text.startswith("{\n", position)
            yield _json_error(name, line, error, one_a_line)
            if not one_a_line:
                return
            end = text.find("\n", position) + 1 or len(text)
        else:
            whole_file = first and not in_list and _skip_gap(text, end) == len(text)
            if whole_file and isinstance(value, dict) and (rows := _unwrap(value, maker)) is not None:
                yield from (TaskRow(f"{name}: task {index}", row) for index, row in enumerate(rows))
            else:
                yield TaskRow(f"{name}:{line}", value)
        position, first = end, False
    if in_list:
        yield TaskRow(f"{name}:{line}", BadRow("the list has no closing `]`. Was the file cut short?"))


def _skip_gap(text: str, position: int) -> int:
    return gap.end() if (gap := _GAP.match(text, position)) else position


def _json_error(name: str, line: int, error: Exception, one_a_line: bool) -> TaskRow:
    if not isinstance(error, json.JSONDecodeError):
        return TaskRow(f"{name}:{line}", BadRow("not valid JSON: nested too deeply, or a number is too long"))
    if one_a_line and error.lineno > line:
        return TaskRow(f"{name}:{line}", BadRow("not valid JSON: the line ends before its value does"))
    return TaskRow(
        f"{name}:{error.lineno}", BadRow(f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}")
    )


def _unwrap(document: dict[str, Any], maker: TaskMaker) -> list[Any] | None:
    """The rows of `{"data": [...]}`, of `{id: task}`, or of a table stored by columns. None if it is one task."""
    values = list(document.values())
    prompts = document.get(maker.layout(tuple(document)).get("prompt"))  # type: ignore[arg-type]
    holds_tasks = isinstance(prompts, list) and prompts and isinstance(prompts[0], dict) and maker.fits(prompts[0])
    if maker.fits(document) and not holds_tasks:
        if isinstance(prompts, dict) and all(isinstance(column, dict) for column in values):
            return [{name: column.get(key) for name, column in document.items()} for key in prompts]
        lengths = {len(column) if isinstance(column, list) else 0 for column in values}
        if isinstance(prompts, list) and prompts and not isinstance(prompts[0], dict) and len(lengths) == 1:
            return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
        return None
    if isinstance(prompts, list) and prompts and isinstance(prompts[0], dict) and "role" in prompts[0]:
        return None  # One task's messages, though the task lacks another column.
    lists = {key: v for key, v in document.items() if isinstance(v, list) and v and isinstance(v[0], dict)}
    fitting = [key for key, rows in lists.items() if maker.fits(rows[0])]
    if len(fitting) > 1:
        return [BadRow(f"it holds several lists of tasks ({', '.join(fitting)}). Save one to a file of its own.")]
    if fitting or len(lists) == 1:
        return lists[(fitting or list(lists))[0]]
    return values if values and all(isinstance(row, dict) and maker.fits(row) for row in values) else None
