"""What a folder still owes, and moving aside the rows that new rollouts will replace."""

import hashlib
import shutil
from array import array
from collections.abc import Iterator
from pathlib import Path

from ..system.files import replacing
from .folder import Folder
from .plan import Plan
from .rows import Line, raw_lines, read_lines
from .summary import Mean

OWED = -1


class Ledger:
    """For each rollout of a plan, the offset of the row that settles it. It holds no trace."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._offsets = array("q", [OWED]) * plan.rollouts
        self.mean = Mean()  # Of the kept rows' rewards.
        self.lines = 0
        self.unkept = array("q")  # The offsets of the other lines, in order.
        self.damaged = 0
        self.first_damaged: int | None = None

    @classmethod
    def read(cls, folder: Folder, plan: Plan) -> "Ledger":
        ledger = cls(plan)
        for line in read_lines(folder.results, plan):
            ledger._enter(line)
        if plan.env.grouped and ledger._reopen_incomplete_groups():
            ledger.mean, ledger.unkept = Mean(), array("q")
            for line in read_lines(folder.results, plan):
                if line.row and ledger.keeps(line):
                    ledger.mean.add(line.row.reward)
                else:
                    ledger.unkept.append(line.offset)
        return ledger

    def _enter(self, line: Line) -> None:
        self.lines += 1
        if line.row is None:
            self.damaged += 1
            self.first_damaged = self.first_damaged or line.number
        elif line.row.error is None and self._offsets[slot := line.row.slot(self.plan)] == OWED:
            self._offsets[slot] = line.offset
            self.mean.add(line.row.reward)
            return
        self.unkept.append(line.offset)

    def _reopen_incomplete_groups(self) -> bool:
        # A group reward compares the members, so a new one cannot join scores that were given without it.
        size, kept = self.plan.rollouts_per_task, self.kept
        whole_group = array("q", [OWED]) * size
        for start in range(0, len(self._offsets), size):
            if OWED in self._offsets[start : start + size]:
                self._offsets[start : start + size] = whole_group
        return self.kept < kept

    @property
    def kept(self) -> int:
        return len(self._offsets) - self._offsets.count(OWED)

    def keeps(self, line: Line) -> bool:
        return line.row is not None and self._offsets[line.row.slot(self.plan)] == line.offset

    def owed(self) -> Iterator[tuple[int, range]]:
        """A task and the numbers of its rollouts, for each request to make."""
        step = self.plan.request_size
        for slot in range(0, len(self._offsets), step):
            if self._offsets[slot] == OWED:
                place, first = divmod(slot, self.plan.rollouts_per_task)
                yield self.plan.task_at(place), range(first, first + step)


def set_aside(folder: Folder, ledger: Ledger) -> None:
    """Move the lines that `ledger` does not keep to the side file. At every moment each line is in one of the two."""
    if not ledger.unkept:
        return
    # The inner file lands first, so a kill between the two leaves lines in both files and never in neither.
    with replacing(folder.results) as results, replacing(folder.replaced) as replaced:
        if folder.replaced.exists():
            with folder.replaced.open("rb") as earlier:
                shutil.copyfileobj(earlier, replaced)
        start = replaced.tell()
        moved = hashlib.sha256()
        next_unkept = next(unkept := iter(ledger.unkept))
        for _, offset, line in raw_lines(folder.results):
            data = line if line.endswith(b"\n") else line + b"\n"
            if offset != next_unkept:
                results.write(data)
            else:
                next_unkept = next(unkept, None)
                replaced.write(data)
                moved.update(data)
        size = replaced.tell() - start
        if size <= start and _digest_from(folder.replaced, start - size) == moved.digest():
            replaced.truncate(start)  # That kill did happen, and these lines are there already.


def _digest_from(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return hashlib.file_digest(file, "sha256").digest()
