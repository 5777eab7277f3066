"""A recording's folder: numbered files of whole groups, of which the oldest go at the size limit. All of it blocks."""

import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path

from ...protocol.codec import to_json
from ...protocol.errors import SetupError
from ...protocol.recording import FORMAT, MANIFEST, SEGMENT, check_manifest, segment_name
from ...system.files import replacing

MAX_SEGMENT = 64 * 2**20
SEGMENTS_IN_LIMIT = 16  # So that making room drops only a small part.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Segments:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        """Raises SetupError if the folder cannot be this daemon's. A full disk is left for `append` to report."""
        self.folder = folder
        self.max_bytes = max_bytes
        self.segment_bytes = min(MAX_SEGMENT, max_bytes // SEGMENTS_IN_LIMIT)
        self._sizes: dict[int, int] = {}  # By number, oldest first.
        self._lock: int | None = None
        try:
            self._claim()
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise SetupError(
                    f"cannot record in {folder}: {error.strerror}. Give --record another folder."
                ) from None
        self.size = sum(self._sizes.values())
        self._current = max(self._sizes, default=0) + 1  # Never an old one, whose last line may be torn.

    def append(self, data: bytes) -> None:
        """Add all of `data`, or none of it. Raises OSError."""
        if self._sizes.get(self._current, 0) and self._sizes[self._current] + len(data) > self.segment_bytes:
            self._current += 1
        while self._sizes and self.size + len(data) > self.max_bytes:
            self._drop_oldest()
        self._write_manifest()
        # Opened each time, so that nothing goes to a file that someone has removed.
        with (self.folder / segment_name(self._current)).open("ab", buffering=0) as file:
            rest = memoryview(data)
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                if len(rest) < len(data):
                    self._take_back(file.fileno(), len(data) - len(rest))
                raise
        self._sizes[self._current] = self._sizes.get(self._current, 0) + len(data)
        self.size += len(data)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)

    def _claim(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if (self.folder / "results.jsonl").exists():
            raise SetupError(f"{self.folder} holds an eval. Give --record another folder.")
        with suppress(FileNotFoundError):
            check_manifest((self.folder / MANIFEST).read_bytes(), self.folder / MANIFEST)
        numbers = sorted(int(found[1]) for name in os.listdir(self.folder) if (found := SEGMENT.fullmatch(name)))
        self._sizes = {number: (self.folder / segment_name(number)).stat().st_size for number in numbers}
        self._lock = os.open(self.folder / ".lock", os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another daemon is recording in {self.folder}. Give each its own folder.") from None
        self._write_manifest()

    def _write_manifest(self) -> None:
        if not (manifest := self.folder / MANIFEST).exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(manifest) as file:
                file.write(to_json({"format": FORMAT}) + b"\n")

    def _drop_oldest(self) -> None:
        oldest = next(iter(self._sizes))
        (self.folder / segment_name(oldest)).unlink(missing_ok=True)
        self.size -= self._sizes.pop(oldest)

    def _take_back(self, descriptor: int, written: int) -> None:
        """Remove a part of a write, and leave the file for good: a reader may have noted the offsets of that part."""
        path, self._current = self.folder / segment_name(self._current), self._current + 1
        with suppress(OSError):
            os.ftruncate(descriptor, size := os.fstat(descriptor).st_size - written)
            if not size:
                path.unlink()
