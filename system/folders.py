"""Run folders, which a process holds by a lock for as long as it lives, and the removal of any folder."""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def make_locked(folder: Path) -> int:
    """Make a run folder, with `private` inside it. Closing the descriptor that is returned gives the folder up."""
    staging = folder.with_name(f".{folder.name}")  # So that no sweep sees the folder before it is locked.
    staging.mkdir(0o700)
    try:
        (staging / "private").mkdir(0o700)
        staging.chmod(0o711)  # Sandboxes of another user are given folders below it.
        lock = os.open(staging / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.write(lock, b"%d\n" % os.getpid())  # On a full disk this fails now, and not some worker later.
        staging.rename(folder)
    except OSError:
        remove_tree(staging)
        raise
    return lock


@contextmanager
def taking_over(folder: Path) -> Iterator[None]:
    """Hold the run folder of a dead process. Raises OSError while it lives, and for a folder that is not ours."""
    if folder.is_symlink() or folder.stat().st_uid != os.getuid():
        raise PermissionError(folder)
    with open(folder / "lock", "r+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def remove_tree(path: Path) -> None:
    """Remove a folder, whatever untrusted code has done to it."""
    with suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    # The code may have taken our permissions away, or nested folders past rmtree's reach.
    if path.exists() and not path.is_symlink():
        script = 'chmod -R u+rwX "$0"; rm -rf "$0"'
        subprocess.run(["/bin/sh", "-c", script, path], env={"PATH": os.defpath}, stderr=subprocess.DEVNULL)
