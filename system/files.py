"""Writes to a file that a crash cannot spoil."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

BUFFER = 1 << 20


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path` whole and synced, or not at all."""
    draft = path.with_name(f".{path.name}.draft")  # A fixed name, so the next try replaces what a kill left.
    try:
        with draft.open("wb", buffering=BUFFER) as file:
            with suppress(FileNotFoundError, PermissionError):
                os.fchmod(file.fileno(), path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    with suppress(OSError):  # Some network and FUSE file systems cannot, and the files themselves are synced.
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
