"""results.jsonl: a trace on each line, with `rollout`, its number among its task's rollouts."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ..protocol.codec import DecodeError, from_json, to_json
from ..protocol.errors import SetupError
from ..protocol.trace import NamedChat, Timings, Trace, TraceError, Usage
from ..system.files import BUFFER
from .plan import Plan

Index = Annotated[int, Meta(ge=0)]


class ResultRow(Struct, gc=False):
    """The small fields of a line. Decoding skips the conversation and the tokens, which are nearly all of it."""

    task_idx: Index
    rollout: Index
    reward: float | None
    error: TraceError | None
    rewards: dict[str, float | None] = {}
    metrics: dict[str, float | None] = {}  # JSON turns NaN into null.
    stop_condition: str = "completed"
    truncated: bool = False
    usage: Usage = msgspec.field(default_factory=Usage)
    timings: Timings = msgspec.field(default_factory=Timings)
    chats: dict[str, NamedChat] = {}

    def slot(self, plan: Plan) -> int:
        return plan.place_of(self.task_idx) * plan.rollouts_per_task + self.rollout


class Line(Struct, gc=False):
    number: int
    offset: int
    data: bytes  # As on disk, with its newline if it has one.
    row: ResultRow | None  # None if it is torn or damaged.


def encode_row(trace: Trace, rollout: int) -> bytes:
    return b'{"rollout":%d,%b\n' % (rollout, to_json(trace)[1:])


def raw_lines(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """The number, offset and bytes of every line that is not blank."""
    if not path.exists():  # The run was killed before its first result.
        return
    offset = 0
    with path.open("rb", buffering=BUFFER) as file:
        for number, data in enumerate(file, 1):
            data = data.removeprefix(codecs.BOM_UTF8)
            if data and not data.isspace():
                yield number, offset, data
            offset += len(data)


def read_lines(path: Path, plan: Plan) -> Iterator[Line]:
    """Every line that is not blank. Raises SetupError if the file as a whole is not this run's results."""
    rows = damaged = 0
    first_fault = ""
    for number, offset, data in raw_lines(path):
        row: ResultRow | None = None
        try:
            if 0 in data:  # `json` would read such a line, and a resume would then mix two encodings.
                raise DecodeError("it holds NUL bytes, as UTF-16 does")
            row = from_json(data, ResultRow)
            _check_is_planned(row, plan, path, number)
            rows += 1
        except DecodeError as error:
            if data.endswith(b"\n") or b"\r" in data:  # Otherwise it is only torn.
                damaged += 1
                first_fault = first_fault or f"line {number}: {error}"
        yield Line(number, offset, data, row)
    # Running a whole eval again is too high a price for a file that was only reformatted.
    if damaged > rows:
        raise SetupError(
            f"{path}: {damaged:,} of {damaged + rows:,} lines are not results ({first_fault}). "
            "It needs one whole JSON object on each line, in UTF-8 with LF or CRLF line ends; "
            "`jq -c .` undoes pretty-printing."
        )


def distinct_lines(path: Path, plan: Plan) -> Iterator[tuple[Line, ResultRow]]:
    """The readable lines, taking the first where a rollout has several."""
    seen = bytearray(plan.rollouts)
    for line in read_lines(path, plan):
        if line.row is not None and not seen[slot := line.row.slot(plan)]:
            seen[slot] = True
            yield line, line.row


def _check_is_planned(row: ResultRow, plan: Plan, path: Path, number: int) -> None:
    if not plan.includes(row.task_idx) or row.rollout >= plan.rollouts_per_task:
        raise SetupError(
            f"{path}, line {number}: rollout {row.rollout} of task {row.task_idx} is outside this run, which has "
            f"{plan.num_tasks} tasks with {plan.rollouts_per_task} rollouts each. "
            "Remove the line, or undo the edit to config.toml."
        )
