"""Warns of rows that make a task, but probably not the task that was meant."""

from collections import Counter, defaultdict

import structlog

from ..env import Task
from .damage import damage_of, is_full_date
from .messages import looks_like_messages

log = structlog.get_logger()

MAX_SHOWN = 10  # Rows for each kind of warning.


class Review:
    """Collects one file's warnings."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._tasks = 0
        self._counts: Counter[str] = Counter()
        self._shown: defaultdict[str, list[str]] = defaultdict(list)
        self._dates: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)

    def note(self, place: str, problem: str, value: str | None = None) -> None:
        self._counts[problem] += 1
        if self._counts[problem] <= MAX_SHOWN:
            self._shown[problem].append(f"{place}: {problem}" + (f" It is {value!r:.80}." if value else ""))

    def check(self, place: str, task: Task, all_fields: bool) -> None:
        """Looks at the prompt and the answer, and for a spreadsheet's row at `all_fields`."""
        self._tasks += 1
        for name, value in task:
            if isinstance(value, str) and (all_fields or name in ("prompt", "answer")):
                if damage := damage_of(value):
                    self.note(place, f"{name} looks like {damage}.", value)
                elif is_full_date(value):
                    self._dates[name].append((place, value))
        if isinstance(prompt := task.prompt, str) and looks_like_messages(prompt):
            self.note(place, "prompt starts like a list of messages, but is sent as plain text.", prompt)
        match prompt:
            case [*_, {"role": "assistant"}]:
                self.note(place, "prompt ends with the assistant's message. If that is the solution, remove it.")
            case [*_, {"role": "user", "content": "" | None}]:
                self.note(place, "prompt ends with an empty message.")

    def log_warnings(self) -> None:
        for name, dates in self._dates.items():
            if 2 * len(dates) <= self._tasks:
                for place, value in dates:
                    self.note(
                        place, f"{name} is a date or a time, unlike most. A spreadsheet may have made it one.", value
                    )
        for problem, lines in self._shown.items():
            for line in lines:
                log.warning(line)
            if more := self._counts[problem] - len(lines):
                log.warning(f"{self._source}: in {more} more rows, {problem}")
