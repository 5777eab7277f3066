"""A daemon's folder, and the removal of what dead workers and dead daemons left.

The folder's name is the daemon's id, and its lock is held while the daemon lives. That is how a start tells a dead
predecessor from a live neighbour.
"""

import asyncio
import contextlib
import fcntl
import os
import re
import secrets
import socket
import stat
import subprocess
import sys
import tempfile
from collections.abc import Coroutine
from pathlib import Path

import structlog

from ..protocol.errors import SetupError
from ..runtimes.notes import find_notes
from ..system import linux as processes
from ..system.folders import remove_tree

log = structlog.get_logger()

_MAX_PATH = 70  # Leaves room below it for the paths of Unix sockets.
SWEEP_TIMEOUT = 120.0


class RunDir:
    def __init__(self, state_dir: str | None) -> None:
        self.id = f"{secrets.randbelow(2**32 - 1) + 1:08x}"
        self.path = _own_folder(state_dir) / self.id
        # Made under another name, so that no neighbour sees it before it is locked.
        unborn = self.path.with_suffix(".new")
        (unborn / "private").mkdir(parents=True, mode=0o700)
        unborn.chmod(0o711)  # Sandboxes of another user are given folders below it.
        self._lock = os.open(unborn / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        unborn.rename(self.path)
        self._sweeps: set[asyncio.Task[None]] = set()
        self._one_sweeper = asyncio.Lock()
        self._unswept: set[str] = set()  # Dead workers that wait for the next sweeper.

    def address(self, name: str) -> str:
        return f"ipc://{self.path}/private/{name}"

    def note_socket(self, path: str) -> None:
        """Remember a socket file elsewhere, for whoever clears up after us."""
        with (self.path / "private" / "sockets").open("a") as notes:
            notes.write(os.path.abspath(path) + "\n")

    def sweep_worker(self, worker: str) -> None:
        self._in_background(self._sweep_worker(worker))

    def sweep_predecessors(self) -> None:
        for folder in self.path.parent.iterdir():
            if folder != self.path and re.fullmatch(r"[0-9a-f]{8}", folder.name):
                self._in_background(self._sweep_if_dead(folder))

    async def close(self) -> None:
        await asyncio.gather(*self._sweeps)
        await self._sweep_daemon(self.path)
        os.close(self._lock)

    def _in_background(self, sweep: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(sweep)
        self._sweeps.add(task)
        task.add_done_callback(self._sweeps.discard)

    async def _sweep_worker(self, worker: str) -> None:
        if find_notes(self.path, worker):
            self._unswept.add(worker)
            async with self._one_sweeper:
                if worker in self._unswept:  # One process for all that wait, as loading an SDK takes a second.
                    workers, self._unswept = sorted(self._unswept), set()
                    await _sweep_sandboxes(self.path, workers)
        crash_file(self.path, worker).unlink(missing_ok=True)
        if (self.path / worker).exists():
            await asyncio.to_thread(remove_tree, self.path / worker)

    async def _sweep_if_dead(self, folder: Path) -> None:
        try:
            lock = os.open(folder / "lock", os.O_RDWR)
        except OSError:
            return
        try:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                await self._sweep_daemon(folder)
        finally:
            os.close(lock)

    async def _sweep_daemon(self, folder: Path) -> None:
        processes.kill_marked(processes.of_daemon(folder.name))
        with contextlib.suppress(OSError):
            for path in (folder / "private" / "sockets").read_text().splitlines():
                if is_socket(path) and not is_listening(path):
                    os.unlink(path)
        if find_notes(folder, None):
            async with self._one_sweeper:
                if not await _sweep_sandboxes(folder, []):
                    return
        await asyncio.to_thread(remove_tree, folder)


async def _sweep_sandboxes(folder: Path, workers: list[str]) -> bool:
    """Those of every worker, if none is named. In a process of its own, so that the broker never loads an SDK."""
    command = [sys.executable, "-P", "-m", f"{__package__}.sweeper", str(folder), str(os.getpid()), *workers]
    # In a session of its own, as Ctrl-C is for the broker.
    sweeper = await asyncio.create_subprocess_exec(
        *command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    )
    try:
        output, _ = await asyncio.wait_for(sweeper.communicate(), SWEEP_TIMEOUT * max(1, len(workers)))
    except TimeoutError:
        sweeper.kill()
        await sweeper.wait()
        output = b"timed out"
    said = output.decode(errors="replace").strip()[-2000:]
    about = {"daemon": folder.name, "worker": " ".join(workers) or None}
    if sweeper.returncode:
        log.warning("a sweep of sandboxes failed", **about, cause=said)
    elif said != "0":
        log.info("swept sandboxes", **about, count=said)
    return not sweeper.returncode


def crash_file(run_dir: Path, worker: str) -> Path:
    """Where a worker leaves its last traceback."""
    return run_dir / "private" / f"{worker}.crash"


def last_words(run_dir: Path, worker: str) -> str:
    try:
        text = crash_file(run_dir, worker).read_text(errors="replace")
    except OSError:
        return ""
    return text.partition("\nExtension modules:")[0].strip()[:8000]


def is_socket(path: str) -> bool:
    return os.path.lexists(path) and stat.S_ISSOCK(os.lstat(path).st_mode)


def is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except (ConnectionRefusedError, FileNotFoundError):
            return False
        except OSError:
            pass  # Busy, or another user's.
        return True


def _own_folder(state_dir: str | None) -> Path:
    name = f"rolloutd-{os.getuid()}"
    folder = Path(state_dir or os.path.join(tempfile.gettempdir(), name))
    if state_dir is None and len(str(folder)) > _MAX_PATH:
        folder = Path("/tmp", name)
    if len(os.fsencode(folder)) > _MAX_PATH:
        raise SetupError(
            f"state_dir {folder} is longer than {_MAX_PATH} bytes, too long for sockets. Choose a shorter one."
        )
    try:
        if not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o711)
        found = folder.stat() if state_dir else folder.lstat()
    except OSError as error:
        raise SetupError(
            f"cannot use {folder} for state: {error.strerror}. Set state_dir to a writable folder."
        ) from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise SetupError(f"{folder} must be a folder that only this user can write to. Mend it, or set state_dir.")
    return folder
