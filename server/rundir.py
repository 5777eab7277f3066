"""A daemon's folder, and the removal of what dead workers and dead daemons left.

The folder's name is the daemon's id, and its lock is held while the daemon lives. That is how a start tells a dead
predecessor from a live neighbour.
"""

import asyncio
import contextlib
import itertools
import os
import re
import secrets
import stat
import tempfile
from pathlib import Path

import structlog
from msgspec import Struct

from ..protocol.errors import RolloutdError, SetupError
from ..protocol.wording import describe
from ..runtimes.owner import find_notes
from ..runtimes.sweep import sweep
from ..system import linux
from ..system.folders import make_locked, remove_tree, taking_over
from ..system.helper import Helper, connect_to_parent, module_command
from ..system.sockets import is_listening, is_socket
from ..system.tasks import BackgroundTasks
from .worker_files import crash_file, lease_file, marker_file, threads_file

log = structlog.get_logger()

SWEEP_TIMEOUT = 120.0
_MAX_PATH = 70  # Leaves room below it for the paths of Unix sockets.


class SweepOrder(Struct):
    folder: str
    workers: list[str]  # Empty for all.


class Swept(Struct):
    count: int
    faults: list[str]


class RunDir:
    def __init__(self, state_dir: str | None) -> None:
        self.id = f"{secrets.randbelow(2**32 - 1) + 1:08x}"
        self.path = _own_folder(state_dir) / self.id
        try:
            self._lock = make_locked(self.path)
        except OSError as error:
            raise _unusable(self.path.parent, error) from None
        if not linux.marks_work():
            log.warning(
                "the hard RLIMIT_LOCKS is finite, so processes that environments start can outlive a template that is "
                "killed. Lift the limit (ulimit -Hx unlimited, or LimitLOCKS=infinity under systemd)."
            )
        self._marks = itertools.count(1)
        self._sweeps = BackgroundTasks()
        self._one_sweeper = asyncio.Lock()
        self._unswept: set[str] = set()  # Dead workers that wait for the next sweeper.

    def new_mark(self) -> int:
        return linux.mark_for(self.id, next(self._marks))

    def address(self, name: str) -> str:
        return f"ipc://{self.path}/private/{name}"

    def note_socket(self, path: str) -> None:
        """Remember a socket file elsewhere, for whoever clears up after us."""
        with (self.path / "private" / "sockets").open("ab") as notes:
            notes.write(os.fsencode(os.path.abspath(path)) + b"\n")

    def sweep_worker(self, worker: str) -> None:
        self._sweeps.start(self._sweep_worker(worker))

    def sweep_predecessors(self) -> None:
        for folder in self.path.parent.iterdir():
            if folder != self.path and re.fullmatch(r"[0-9a-f]{8}", folder.name):
                self._sweeps.start(self._sweep_if_dead(folder))

    async def close(self) -> None:
        await self._sweeps.wait()
        await self._sweep_daemon(self.path)
        os.close(self._lock)

    async def _sweep_worker(self, worker: str) -> None:
        if find_notes(self.path, worker):
            self._unswept.add(worker)
            async with self._one_sweeper:
                if worker in self._unswept:  # One process for all that wait, as loading an SDK takes a second.
                    workers, self._unswept = sorted(self._unswept), set()
                    await _sweep_sandboxes(self.path, workers)
        for file in (crash_file, lease_file, threads_file, marker_file):
            file(self.path, worker).unlink(missing_ok=True)
        if (self.path / worker).exists():
            await asyncio.to_thread(remove_tree, self.path / worker)

    async def _sweep_if_dead(self, folder: Path) -> None:
        with contextlib.suppress(OSError), taking_over(folder):
            await self._sweep_daemon(folder)

    async def _sweep_daemon(self, folder: Path) -> None:
        linux.kill_marked(linux.of_daemon(folder.name))
        with contextlib.suppress(OSError):
            for path in os.fsdecode((folder / "private" / "sockets").read_bytes()).splitlines():
                if is_socket(path) and not is_listening(path):
                    os.unlink(path)
        if find_notes(folder, None):
            async with self._one_sweeper:
                if not await _sweep_sandboxes(folder, []):
                    return
        await asyncio.to_thread(remove_tree, folder)


async def _sweep_sandboxes(folder: Path, workers: list[str]) -> bool:
    """Remove dead workers' sandboxes, from a process of its own so that the broker never loads an SDK."""
    try:
        sweeper: Helper[Swept] = Helper(module_command(__name__), Swept)
        try:
            sweeper.messages.post(SweepOrder(str(folder), workers))
            swept = await asyncio.wait_for(sweeper.messages.listen(), SWEEP_TIMEOUT * max(1, len(workers)))
        finally:
            await sweeper.stop()
    except (OSError, EOFError) as error:
        swept = Swept(0, [f"the sweeper did not answer: {describe(error)}"])
    about = {"daemon": folder.name, "worker": " ".join(workers) or None}
    if swept.faults:
        log.warning("a sweep of sandboxes failed", **about, cause="\n".join(swept.faults)[-2000:])
    elif swept.count:
        log.info("swept sandboxes", **about, count=swept.count)
    return not swept.faults


async def _sweep_as_ordered(order: SweepOrder) -> Swept:
    swept = Swept(0, [])
    for worker in order.workers or [None]:
        try:
            swept.count += await sweep(Path(order.folder), worker)
        except RolloutdError as error:
            swept.faults.append(str(error))
    return swept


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
        raise _unusable(folder, error) from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise SetupError(f"{folder} must be a folder that only this user can write to. Mend it, or set state_dir.")
    return folder


def _unusable(folder: Path, error: OSError) -> SetupError:
    return SetupError(f"cannot use {folder} for state: {error.strerror}. Set state_dir to a writable folder with room.")


if __name__ == "__main__":
    parent = connect_to_parent(SweepOrder)
    parent.send(asyncio.run(_sweep_as_ordered(parent.receive())))
