"""An eval's folder: who holds it, and writes to it that a crash cannot spoil."""

import fcntl
import itertools
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..clients.saved import refuse_several_runs
from ..protocol.errors import SetupError
from ..system.files import replacing, sync_folder
from .plan import Plan, dump_plan, load_plan


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.config = self.path / "config.toml"
        self.results = self.path / "results.jsonl"
        self.replaced = self.path / "replaced.jsonl"
        self.summary = self.path / "summary.json"
        self._lock = self.path / ".lock"

    @classmethod
    def fresh(cls, parent: Path, *words: str) -> "Folder":
        """Make a folder that no other run has, named for `words` and the time."""
        parts = [re.sub(r"[^A-Za-z0-9.]+", "-", word).strip("-.")[-40:] for word in words]
        name = "_".join([*filter(None, parts), time.strftime("%Y%m%d-%H%M%S")]).lstrip("-")
        parent.mkdir(parents=True, exist_ok=True)
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        while True:
            with suppress(FileExistsError):
                (path := parent / next(names)).mkdir()
                return cls(path)

    def read_plan(self) -> Plan:
        if not self.config.is_file():
            refuse_several_runs(self.path)
            cause = "it has no config.toml" if self.path.is_dir() else "there is no such folder"
            raise SetupError(f"{self.path} is not an eval run: {cause}. Give the folder that `rolloutd eval` printed.")
        return load_plan(self.config.read_bytes(), str(self.config))

    def write_plan(self, plan: Plan, key: str | None) -> None:
        data = dump_plan(plan, key)
        if not self.config.exists() or self.config.read_bytes() != data:
            with replacing(self.config) as file:
                file.write(data)

    def check_unused(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise SetupError(f"{self.path} is a file. Give -o a folder.")
        for path in (self.config, self.results, self.replaced, self.summary):
            if os.path.lexists(path):
                raise SetupError(
                    f"{self.path} already holds a {path.name}, and a new run never overwrites an old one. "
                    f"Give -o another folder, or finish that run with: rolloutd eval --resume {self.path}"
                )

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out. The kernel lets go when this process ends, however it ends."""
        # A file of its own: the others get replaced, and NFS shares a lock only on a file open for writing.
        with self._lock.open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(f"another run is using {self.path}. Wait for it to end, or stop it.") from None
            yield

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, and hold it for a new run."""
        self.path.mkdir(parents=True, exist_ok=True)
        sync_folder(self.path.parent)
        with self.held():
            self.check_unused()
            try:
                yield
            except BaseException:
                with suppress(OSError):
                    if list(self.path.iterdir()) == [self._lock]:  # It came to nothing.
                        self._lock.unlink()
                        self.path.rmdir()
                raise


class Appender:
    """Adds whole lines to a file, unbuffered, so that they outlive this process."""

    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        self._size = os.fstat(self._fd).st_size
        # An editor may have dropped the last newline.
        self._lead = b"\n" if self._size and os.pread(self._fd, 1, self._size - 1) != b"\n" else b""
        sync_folder(path.parent)

    def append(self, lines: bytes) -> None:
        data = memoryview(self._lead + lines)
        try:
            written = 0
            while written < len(data):
                written += os.write(self._fd, data[written:])
        except OSError:
            # A torn line would force the resume to copy the file, and the disk may have no room for that.
            with suppress(OSError):
                os.ftruncate(self._fd, self._size)
            raise
        self._size += written
        self._lead = b""

    def sync(self) -> None:
        os.fsync(self._fd)

    def close(self) -> None:
        os.close(self._fd)
