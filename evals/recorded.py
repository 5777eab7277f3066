"""An index of a recording: the small fields of each group, and where its lines are. It can follow a growing folder."""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from ..clients.batches.advantages import has_signal
from ..clients.saved import SavedLine, saved_lines, trace_files
from ..protocol.codec import DecodeError, from_json
from ..protocol.recording import decode_trace
from ..protocol.trace import TOOL_ERRORS, Credit, NamedChat, Timings, TraceError, Usage
from .page_parts import PREVIEW, prompt_preview, shown_fields
from .summary import UNNAMED


class _Row(Struct, gc=False):
    """The small fields of a line."""

    reward: float | None
    group: str = ""
    weight: float = 1.0
    env: str = ""
    task_idx: int | None = None
    policy_version: int | None = None
    tags: tuple[str, ...] = ()
    error: TraceError | None = None
    rewards: dict[str, float | None] = {}
    metrics: dict[str, float | None] = {}
    credits: list[Credit] = []
    chats: dict[str, NamedChat] = {}
    stop_condition: str = "completed"
    truncated: bool = False
    usage: Usage = msgspec.field(default_factory=Usage)
    timings: Timings = msgspec.field(default_factory=Timings)


class ListedRollout(Struct, omit_defaults=True, rename="camel", gc=False):
    reward: float | None
    tokens: int
    rewards: dict[str, float | None]
    truncated: bool = False
    tool_errors: float = 0
    stop: str = "completed"
    cause: str = ""


class ListedGroup(Struct, omit_defaults=True, gc=False):
    """Lines of one group that follow one another. The page joins the parts that have one `id`."""

    part: int
    id: str
    env: str
    index: int | None
    version: int | None  # The oldest.
    started: float
    prompt: str
    rollouts: list[ListedRollout]
    weight: float = 1.0
    tags: tuple[str, ...] = ()
    signal: bool = False  # Chats or turns differ in reward, which the rollouts' rewards need not show.


class _Place(NamedTuple):
    file: Path
    spans: list[tuple[int, int]]  # The offset and size of each line.


class RecordingIndex:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.groups: dict[int, ListedGroup] = {}  # By `part`, oldest first.
        self.damaged = 0
        self._places: dict[int, _Place] = {}
        self._read_to: dict[Path, int] = {}
        self._parts = itertools.count()

    def update(self) -> None:
        """Read what was added, and forget what the size limit has dropped."""
        files = trace_files(self.path)
        if dropped := self._read_to.keys() - files:
            self._read_to = {file: offset for file, offset in self._read_to.items() if file not in dropped}
            for part in [part for part, place in self._places.items() if place.file in dropped]:
                del self._places[part], self.groups[part]
        for file in files:
            for _, lines in itertools.groupby(self._new_rows(file), lambda pair: pair[1].group or pair[0].offset):
                self._add(file, list(lines))

    def traces(self, part: int) -> list[dict[str, Any]] | None:
        """What the page shows of a group's traces, or None if they are gone."""
        with suppress(KeyError, FileNotFoundError, DecodeError), (place := self._places[part]).file.open("rb") as file:
            return [shown_fields(from_json(os.pread(file.fileno(), size, at), dict)) for at, size in place.spans]
        return None

    def _new_rows(self, file: Path) -> Iterator[tuple[SavedLine, _Row]]:
        for line in saved_lines(file, self._read_to.setdefault(file, 0)):
            try:
                yield line, from_json(line.data, _Row)
            except DecodeError:
                if not line.data.endswith(b"\n"):  # The rest may yet come.
                    return
                self.damaged += 1
            self._read_to[file] = line.offset + len(line.data)

    def _add(self, file: Path, lines: list[tuple[SavedLine, _Row]]) -> None:
        part, rows = next(self._parts), [row for _, row in lines]
        first, signal = rows[0], False
        if any(row.credits or row.chats for row in rows):
            with suppress(ValueError):
                signal = has_signal([decode_trace(line.data) for line, _ in lines])
        self._places[part] = _Place(file, [(line.offset, len(line.data)) for line, _ in lines])
        self.groups[part] = ListedGroup(
            part,
            first.group or str(part),
            first.env,
            first.task_idx,
            min((row.policy_version for row in rows if row.policy_version is not None), default=None),
            first.timings.started,
            next(filter(None, (prompt_preview(from_json(line.data)) for line, _ in lines)), ""),
            list(map(_listed, rows)),
            first.weight,
            first.tags,
            signal,
        )


def _listed(row: _Row) -> ListedRollout:
    tokens, tool_errors = row.usage.output_tokens, row.metrics.get(TOOL_ERRORS) or 0
    if error := row.error:
        stop, cause = f"{error.phase}: {error.code}", error.cause[:PREVIEW] or error.code
        return ListedRollout(None, tokens, {}, row.truncated, tool_errors, stop, cause)
    chats = {f"{name or UNNAMED} (chat)": chat.reward for name, chat in row.chats.items() if chat.reward is not None}
    return ListedRollout(row.reward, tokens, row.rewards | chats, row.truncated, tool_errors, row.stop_condition)
