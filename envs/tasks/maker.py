"""Makes tasks of rows, whether they come from a file, a dataset, `Env.tasks` or a request."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from pydantic import BaseModel, ValidationError

from ...protocol.errors import SetupError
from ...protocol.wording import describe, explain, suggest
from ..env import Task
from .messages import parse_literal, read_prompt, without_final_reply

ModelT = TypeVar("ModelT", bound=BaseModel)

_GAPS = re.compile(r"[\s_-]+")
SYNONYMS = {"prompt": ("question", "problem")}
CONVERSATIONS = ("messages", "conversations", "conversation")  # Columns that hold a prompt, often with its solution.

# GSM8K's answers are worked solutions that end in "#### 1,234".
_FINAL_NUMBER = re.compile(r"(?:^|\s)####\s*(-?[\d,]*\.?\d+)\s*\Z")
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


class BadRow(Exception):
    """A row makes no task. The reader adds where it stands."""


class TaskRow(NamedTuple):
    place: str  # For errors: the file and line.
    value: Any  # A BadRow if it could not be read.
    cells: bool = False


class MissingColumn(BadRow):
    pass


def plain_name(column: object) -> str:
    """So that a header typed as ` Test Cases` finds the field `test_cases`."""
    return _GAPS.sub("_", str(column).strip().strip("\ufeff").casefold())


class TaskMaker:
    def __init__(self, task_type: type[Task], columns: Mapping[str, str]) -> None:
        self.task_type = task_type
        self._columns = columns
        fields = task_type.model_fields
        self._keys = {  # What pydantic wants each field to be called.
            name: field.validation_alias if isinstance(field.validation_alias, str) else name
            for name, field in fields.items()
        }
        self._required = [name for name, field in fields.items() if field.is_required()]
        # A validator that sees the whole row may build fields from columns of any name.
        validators = task_type.__pydantic_decorators__.model_validators.values()
        self._reads_rows = any(validator.info.mode != "after" for validator in validators) or any(
            not isinstance(field.validation_alias, str | None) for field in fields.values()
        )
        self._keeps_extras = task_type.model_config.get("extra") == "allow"
        self._model = task_type
        if self._reads_rows and not self._keeps_extras:  # Such a validator may pass on the columns that it has read.
            body = {"__module__": task_type.__module__, "model_config": {"extra": "ignore"}}
            self._model = cast(type[Task], type(task_type.__name__, (task_type,), body))
        self._takes_messages = fields["prompt"].annotation == Task.model_fields["prompt"].annotation
        self._synonyms: dict[str, tuple[str, ...]] = dict(SYNONYMS)
        if self._takes_messages and "prompt" in self._required and not self._reads_rows:
            self._synonyms["prompt"] += CONVERSATIONS
        self._layouts: dict[tuple[Any, ...], dict[str, Any]] = {}
        for name in columns:
            if name not in fields:
                raise SetupError(
                    f"--column {name}={columns[name]}: {task_type.__name__} has no field {name!r}."
                    f"{suggest(name, fields)} Write FIELD=COLUMN, where FIELD is one of: {', '.join(fields)}."
                )

    def fits(self, header: Iterable[Any]) -> bool:
        """Whether these columns hold every required field."""
        layout = self.layout(tuple(header))
        return bool(layout) and all(name in layout for name in self._required)

    def layout(self, header: tuple[Any, ...]) -> dict[str, Any]:
        """From each field to the column that holds it. A tuple is a path into nested objects."""
        if (layout := self._layouts.get(header)) is not None:
            return layout
        loose = {plain_name(column): column for column in reversed(header)}
        layout = {}
        for name, key in self._keys.items():
            synonyms = [word for word in self._synonyms.get(name, ()) if word not in self._keys]
            chosen = self._columns.get(name)
            for wanted in [chosen] if chosen else [key, name, *synonyms]:
                if wanted in header or plain_name(wanted) in loose:
                    layout[name] = wanted if wanted in header else loose[plain_name(wanted)]
                    break
            else:
                if chosen and chosen.partition(".")[0] in header:
                    layout[name] = tuple(chosen.split("."))
        if len(self._layouts) < 256 and len(repr(header)) < 10_000:  # Requests choose their own keys.
            self._layouts[header] = layout
        return layout

    def number_columns(self, header: tuple[str, ...]) -> list[str]:
        """The columns in which a number means its value: the answer's, and those of numeric fields."""
        fields, layout = self.task_type.model_fields, self.layout(header)
        numeric = (int, float, int | None, float | None, int | float)
        columns = [layout[name] for name in layout if name == "answer" or fields[name].annotation in numeric]
        if self._keeps_extras and "answer" not in fields:
            columns.append("answer")
        return [column for column in dict.fromkeys(columns) if column in header]

    def make(
        self, row: Any, *, cells: bool = False, mapped: bool = True, warn: Callable[[str], None] = lambda _: None
    ) -> Task:
        """`cells` is for a spreadsheet's row, where an empty cell means no value."""
        if isinstance(row, str) and self._required == ["prompt"]:
            row = {"prompt": row}
        if not isinstance(row, (dict, Mapping)):
            raise BadRow(f"a task is a {self.task_type.__name__} or an object with its fields, not {row!r:.60}")
        layout = self.layout(tuple(row))
        values = {}
        if self._reads_rows or self._keeps_extras:
            values = {column: value for column, value in row.items() if column not in layout.values()}
        for name in self._keys:
            if name in layout:
                value = _follow(row, layout[name])
            elif not mapped and name in row:
                value = row[name]
            elif (name in self._required or (mapped and name in self._columns)) and not self._reads_rows:
                raise self._missing(name, row)
            else:
                continue
            if isinstance(value, float) and math.isnan(value):  # NaN, which is how pandas writes a missing value.
                value = None
            empty = value is None or (cells and _is_blank(value))
            if empty and name not in self._required:
                if value is not None or not self._takes_none(name):
                    continue
            elif (empty and name in ("prompt", "answer") and not self._takes_none(name)) or (
                name == "prompt" and _is_blank(value)
            ):
                raise BadRow(f"{name} is empty")
            if name == "prompt" and self._takes_messages:
                value = self._prompt(value, layout.get(name), warn)
            values[self._keys[name]] = _final_answer(value) if name == "answer" else value
        try:
            return validate_text(self._model, values)
        except ValidationError as error:
            raise BadRow(explain(error)) from None
        except Exception as error:
            raise BadRow(f"a validator of {self.task_type.__name__} raised {describe(error)}") from None

    def _prompt(self, value: Any, column: Any, warn: Callable[[str], None]) -> Any:
        try:
            prompt = read_prompt(value)
        except ValueError as error:
            if self._reads_rows or self.task_type.__pydantic_decorators__.field_validators:
                return value  # The task's own validator may know the form.
            raise BadRow(f"prompt: {error}") from None
        is_conversation = "prompt" not in self._columns and column != "prompt" and plain_name(column) in CONVERSATIONS
        if is_conversation and prompt is not value and (asked := without_final_reply(prompt)) != prompt:
            if not asked:
                raise BadRow(f"{column} holds only the assistant's messages")
            warn(
                f"{column} ends with the assistant's message, which was left out as the solution. "
                f"To send it, use --column prompt={column}."
            )
            return asked
        return prompt

    def _takes_none(self, name: str) -> bool:
        return type(None) in getattr(self.task_type.model_fields[name].annotation, "__args__", ())

    def _missing(self, name: str, row: Mapping[Any, Any]) -> MissingColumn:
        wanted = [self._columns[name]] if name in self._columns else [self._keys[name], *SYNONYMS.get(name, ())]
        found = ", ".join(f"{column!r:.40}" for column in list(row)[:20]) or "none"
        return MissingColumn(
            f"no {' or '.join(map(repr, wanted))} among its columns ({found}). "
            f"Name the column with --column {name}=COLUMN, or correct the row."
        )


def _is_blank(value: Any) -> bool:
    return value == [] or (isinstance(value, str) and not value.strip())


def _follow(row: Mapping[Any, Any], column: Any) -> Any:
    if not isinstance(column, tuple):
        return row[column]
    value: Any = row
    for step in column:
        try:
            value = value[int(step) if isinstance(value, list) else step]
        except (LookupError, TypeError, ValueError):
            raise BadRow(f"{'.'.join(column)} leads nowhere: there is no {step!r} in {value!r:.60}") from None
    return value


def _final_answer(value: Any) -> Any:
    if isinstance(value, str) and "####" in value and (match := _FINAL_NUMBER.search(value)):
        return match[1].replace(",", "") if _THOUSANDS.fullmatch(match[1]) else match[1]
    return value


def validate_text(model: type[ModelT], values: dict[str, Any]) -> ModelT:
    """Validate values that may have come as text, from a flag or a cell: where a list or object is due, parse one."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        mended = dict(values)
        for problem in error.errors():
            key = problem["loc"][0] if problem["loc"] else None
            if not isinstance(key, str) or key not in values:
                continue
            value = values[key]
            if isinstance(value, str):
                mended[key] = parse_literal(value)
            elif problem["type"] == "string_type" and isinstance(value, bool | int | float):
                mended[key] = json.dumps(value)  # A flag's or a file's `true` or `42`, for a field of text.
        if all(mended[key] is value for key, value in values.items()):
            raise
        return model.model_validate(mended)
