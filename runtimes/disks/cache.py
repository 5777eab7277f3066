"""The folder in which a machine's workers share prepared disks.

    KEY/          a finished disk. Each user holds a shared lock on the folder, and eviction needs an exclusive one.
    KEY.draft/    a disk that is being made, locked by its maker. One rename finishes it, so none is seen half made.
    KEY.failed    the cause of a failure, and KEY.log its output
    KEY/*.busy    a change to a shared disk is under way. If no one holds that disk, the change was cut short.
    NAME.trash/   a disk that is being removed

The kernel frees a dead process's locks, so an unlocked draft or trash folder is a leftover, and is removed.
"""

import asyncio
import fcntl
import functools
import json
import os
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import structlog

from ...system.folders import remove_tree
from ..errors import PreparationFailed

log = structlog.get_logger()

POLL = 0.05  # Seconds between tries of a lock. A blocking wait would take a thread, and could not be cancelled.
MAX_LOG = 16 << 20
_RECORD = "disk.json"
# Holds the boot's id until the disk has been flushed, which takes too long to wait for. A power cut may have left a
# disk of an earlier boot with empty files.
_UNFLUSHED = "unflushed"
_FAILURES_KEPT = 7 * 86400


@dataclass(slots=True)
class Disk:
    key: str
    folder: Path
    data: dict[str, Any] = field(default_factory=dict)  # The runtime's own, as JSON.
    parents: list[str] = field(default_factory=list)  # The keys of disks that must stay while this one does.
    size: int = 0  # Bytes. The cache adds those in `folder`.

    def save(self) -> None:
        scratch = self.folder / f"{_RECORD}.new"
        scratch.write_text(json.dumps({"data": self.data, "parents": self.parents, "size": self.size}))
        scratch.replace(self.folder / _RECORD)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """If a kill, a cancel or a time-out cuts the block short, the next trim removes this disk."""
        (mark := self.folder / f"{os.urandom(8).hex()}.busy").touch()
        try:
            yield
        except PreparationFailed:  # The program that failed has cleaned up.
            mark.unlink()
            raise
        mark.unlink()


@dataclass(slots=True)
class Draft(Disk):
    """A disk that is being made. `save` it before making anything elsewhere, so that a leftover can be found."""

    held: ExitStack = field(default_factory=ExitStack)  # Closed when the draft is finished or dropped.

    def log(self, output: bytes) -> None:
        with open(self.folder / "log", "ab") as file:
            if file.tell() > MAX_LOG:
                file.truncate(0)
            file.write(output)


class DiskCache:
    def __init__(self, folder: Path, limit: int, discard: Callable[[Disk], Awaitable[None]]) -> None:
        """`discard` removes what a disk has outside its folder."""
        self.folder = folder
        self._limit = limit
        self._discard = discard
        folder.mkdir(0o700, parents=True, exist_ok=True)

    def take(self, key: str, stack: ExitStack | AsyncExitStack) -> Disk | None:
        """The finished disk, if there is one. It is not evicted until `stack` closes."""
        if (lock := _lock(folder := self.folder / key, fcntl.LOCK_SH)) is None:
            return None
        if (disk := _read(folder)) is None:
            os.close(lock)
            return None
        stack.callback(os.close, lock)
        os.utime(lock)
        return disk

    def drop(self, disk: Disk) -> None:
        """Take a disk out of the cache although it may be in use. The next trim after that use removes it."""
        if (found := _read(disk.folder)) and found.data == disk.data:  # Otherwise it has been prepared again.
            with suppress(FileNotFoundError):
                disk.folder.rename(self._trash())

    async def obtain(
        self, key: str, stack: ExitStack, make: Callable[[Draft], Awaitable[None]], conditions: str = ""
    ) -> Disk:
        """Take the disk. If it is missing, one process calls `make`, and the others wait for that one."""
        folder = self.folder / f"{key}.draft"
        while not (disk := self.take(key, stack)):
            self.check_failure(key, conditions)
            folder.mkdir(exist_ok=True)
            if (lock := _lock(folder, fcntl.LOCK_EX)) is None:
                await asyncio.sleep(POLL)
                continue
            stack.callback(os.close, lock)
            try:
                if any(folder.iterdir()) or (self.folder / key).exists():  # A leftover, or another has just finished.
                    await self._remove(folder)
                    if not _read(self.folder / key):
                        await self.remove(key)
                    await asyncio.sleep(POLL)
                    continue
                self.check_failure(key, conditions)
                return await self._make(Draft(key, folder), lock, make)
            except BaseException:
                if _is_at(lock, folder):
                    await self._remove(folder)
                raise
        return disk

    @asynccontextmanager
    async def turn(self, of: int) -> AsyncIterator[None]:
        """Wait until fewer than `of` preparations run on this machine."""
        places = [self.folder / f"{number}.turn" for number in range(of)]
        for place in places:
            place.touch()
        while (lock := next(filter(None, (_lock(place, fcntl.LOCK_EX) for place in places)), None)) is None:
            await asyncio.sleep(4 * POLL)
        try:
            yield
        finally:
            os.close(lock)

    def check_failure(self, key: str, conditions: str) -> None:
        """Raise a recent failure again. `conditions` stands for the settings that could mend one, such as a limit."""
        with suppress(OSError, ValueError):
            failure = json.loads((self.folder / f"{key}.failed").read_bytes())
            if time.time() < failure["until"] and failure.get("conditions") == conditions:
                raise PreparationFailed(failure["cause"], retryable=failure["retryable"])

    def note_failure(self, draft: Draft, failure: PreparationFailed, seconds: float, conditions: str) -> None:
        with suppress(OSError):  # The disk may be full.
            fields = {"cause": str(failure), "retryable": failure.retryable, "until": time.time() + seconds}
            (self.folder / f"{draft.key}.failed").write_text(json.dumps(fields | {"conditions": conditions}))
            (draft.folder / "log").replace(self.log_of(draft.key))

    def log_of(self, key: str) -> Path:
        """Where the output of a failed preparation is."""
        return self.folder / f"{key}.log"

    def forget_failures(self, older_than: float = 0) -> None:
        for path in self.folder.glob("*.failed"):
            with suppress(OSError):
                if path.stat().st_mtime <= time.time() - older_than:
                    path.unlink()
                    path.with_suffix(".log").unlink()

    def disks(self) -> list[Disk]:
        """Least recently used first."""
        found = []
        for folder in self.folder.iterdir():
            with suppress(OSError):
                if not folder.suffix and (disk := _read(folder)):
                    found.append((folder.stat().st_mtime, disk))
        return [disk for _, disk in sorted(found, key=lambda pair: pair[0])]

    async def trim(self, limit: int | None = None) -> None:
        """Remove leftovers, and then unused disks until the rest fit."""
        self.forget_failures(_FAILURES_KEPT)
        for folder in [*self.folder.glob("*.draft"), *self.folder.glob("*.trash")]:
            with _unless_in_use(folder) as is_ours:
                if is_ours:
                    await self._remove(folder)
        for mark in self.folder.glob(f"*/{_UNFLUSHED}"):
            if not mark.parent.suffix and not _read(mark.parent):
                await self.remove(mark.parent.name)
        for mark in [mark for mark in self.folder.glob("*/*.busy") if not mark.parent.suffix]:
            with _unless_in_use(mark.parent) as is_ours:
                if is_ours and mark.exists():
                    await self._remove(mark.parent)
        limit = self._limit if limit is None else limit
        while True:
            disks = await asyncio.to_thread(self.disks)
            before = total = sum(disk.size for disk in disks)
            needed = {key for disk in disks for key in disk.parents}
            for disk in disks:
                if total > limit and disk.key not in needed and await self.remove(disk.key):
                    total -= disk.size
            if total == before:  # Otherwise a parent may have become free.
                return

    async def flush(self) -> None:
        if marks := [mark for mark in self.folder.glob(f"*/{_UNFLUSHED}") if _read(mark.parent)]:
            await asyncio.to_thread(_flush, self.folder, marks)

    async def remove(self, key: str) -> bool:
        """False if the disk is in use, or another disk needs it."""
        with _unless_in_use(self.folder / key) as is_ours:
            if not is_ours:
                return False
            if _read(self.folder / key) and any(key in disk.parents for disk in await asyncio.to_thread(self.disks)):
                return False
            await self._remove(self.folder / key)
            return True

    async def _make(self, draft: Draft, lock: int, make: Callable[[Draft], Awaitable[None]]) -> Disk:
        with draft.held:
            await make(draft)
            draft.size += await asyncio.to_thread(measure, draft.folder)
            (draft.folder / _UNFLUSHED).write_text(_boot())
            draft.save()
            folder = draft.folder.rename(self.folder / draft.key)
            fcntl.flock(lock, fcntl.LOCK_SH)
        (self.folder / f"{draft.key}.failed").unlink(missing_ok=True)
        self.log_of(draft.key).unlink(missing_ok=True)
        return Disk(draft.key, folder, draft.data, draft.parents, draft.size)

    def _trash(self) -> Path:
        return self.folder / f"{os.urandom(8).hex()}.trash"

    async def _remove(self, folder: Path) -> None:
        """The caller holds the folder's lock."""
        folder = folder.rename(self._trash())
        try:
            if disk := _read_record(folder):
                await self._discard(disk)
        except Exception as error:
            log.warning("a prepared disk was not removed, and will be tried again", cause=str(error))
        else:
            await asyncio.to_thread(remove_tree, folder)


def measure(folder: Path) -> int:
    """The bytes that a folder takes on its disk."""
    said = subprocess.run(["du", "-sxk", folder], capture_output=True).stdout
    return int(said.split()[0]) * 1024 if said else 0


def _flush(folder: Path, marks: list[Path]) -> None:
    if subprocess.run(["sync", "-f", folder]).returncode == 0:
        for mark in marks:
            mark.unlink(missing_ok=True)


@functools.cache
def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def _read(folder: Path) -> Disk | None:
    with suppress(OSError):
        if (folder / _UNFLUSHED).read_text() != _boot():
            return None
    return _read_record(folder)


def _read_record(folder: Path) -> Disk | None:
    try:
        return Disk(folder.name, folder, **json.loads((folder / _RECORD).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None


def _lock(path: Path, kind: int) -> int | None:
    """A descriptor that holds the lock, or None if the path is missing or locked."""
    try:
        lock = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    with suppress(BlockingIOError):
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
        if _is_at(lock, path):  # It may have been renamed since we opened it.
            return lock
    os.close(lock)
    return None


@contextmanager
def _unless_in_use(folder: Path) -> Iterator[bool]:
    """An exclusive lock for the block. Gives False if the folder is missing, or someone holds it."""
    lock = _lock(folder, fcntl.LOCK_EX)
    try:
        yield lock is not None
    finally:
        if lock is not None:
            os.close(lock)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
