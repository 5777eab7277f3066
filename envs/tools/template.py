"""The process that loads a tool server once, and forks it for each rollout.

A worker has threads and an event loop, so it cannot fork safely; this process has neither. It forks and reaps in
one loop, so the two never overlap.

The worker sends a socket for each rollout. The child serves calls on it, with no part for the template in them. The
template keeps a copy only to see the worker hang up, and closes it last, when the processes and the folder are gone.
So a hang-up is all that the cleanup needs, and neither a cancellation nor the worker's death can skip it.
"""

import ctypes
import fcntl
import gc
import os
import random
import select
import signal
import socket
import stat
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from setproctitle import setproctitle

from ...protocol import codec
from ...system.folders import remove_tree
from .child import Served, explain, load, serve
from .wire import SPEC_FILE, Loaded, Message, Spec, frame

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


@dataclass(slots=True)
class Child:
    pid: int
    link: socket.socket
    folder: Path
    kill_at: float | None = None


class Template:
    def __init__(self, served: Served, control: socket.socket, root: Path) -> None:
        self.served = served
        self.control = control
        self.root = root
        self.threads = len(os.listdir("/proc/self/task"))
        self.children: dict[int, Child] = {}
        self.started_by_load = _child_pids()
        self.read_only_files = _read_only_files()
        self.exits, self.exits_writer = socket.socketpair()

    def run(self) -> None:
        """Serve until the worker closes the control socket, or dies."""
        self.exits_writer.setblocking(False)
        signal.set_wakeup_fd(self.exits_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            ready = self._wait()
            for child in self.children.values():
                if child.kill_at is None and child.link.fileno() in ready:
                    child.kill_at = time.monotonic() + self.served.grace
                if child.kill_at is not None and child.kill_at <= time.monotonic():
                    _kill(child.pid)
            if self.exits.fileno() in ready:
                self.exits.recv(4096)
                self._reap()
            if self.control.fileno() in ready:
                name, descriptors, _, _ = socket.recv_fds(self.control, 256, 1)
                if not name:
                    return
                if descriptors:  # There is none if this process is out of them; the worker then sees a hang-up.
                    self._start(socket.socket(fileno=descriptors[0]), self.root / name.decode())

    def _wait(self) -> set[int]:
        poll = select.poll()
        poll.register(self.control, select.POLLIN)
        poll.register(self.exits, select.POLLIN)
        timeout = None
        for child in self.children.values():
            if child.kill_at is None:
                poll.register(child.link, select.POLLRDHUP)
            else:
                timeout = 100
        return {descriptor for descriptor, _ in poll.poll(timeout)}

    def _start(self, link: socket.socket, folder: Path) -> None:
        os.set_inheritable(link.fileno(), False)
        try:
            folder.mkdir(mode=0o700)
            pid = self._fork(link, folder) if self.threads == 1 else self._spawn(link, folder)
        except OSError as error:
            _finish(link, folder, f"could not start: {error}")
        else:
            self.children[pid] = Child(pid, link, folder)

    def _fork(self, link: socket.socket, folder: Path) -> int:
        template = os.getpid()
        if pid := os.fork():
            return pid
        try:
            os.setsid()
            _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == template:
                self._detach()
                _run_child(self.served, link, folder)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _spawn(self, link: socket.socket, folder: Path) -> int:
        argv = [sys.executable, "-Pum", __spec__.name, str(self.root), "3", folder.name]
        return os.posix_spawn(
            sys.executable, argv, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, link.fileno(), 3)], setsid=True
        )

    def _detach(self) -> None:
        """In a new child, let go of all that it would share with the other rollouts."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for inherited in (self.control, self.exits, self.exits_writer, *(c.link for c in self.children.values())):
            inherited.close()
        for descriptor in self.read_only_files:  # Forks share a file's position.
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor, inheritable=False)
            os.close(own)

    def _reap(self) -> None:
        ended = []
        with suppress(ChildProcessError):
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = exited
                self.started_by_load.discard(pid)
                if pid in self.children:
                    with suppress(OSError):
                        os.killpg(pid, signal.SIGKILL)
                    ended.append((self.children.pop(pid), _describe(status)))
        if ended:
            # A live child adopts its own orphans, so whatever else is below this process was left by a dead one.
            _end_children(spare=self.children.keys() | self.started_by_load)
        for child, how in ended:
            _finish(child.link, child.folder, how)


def _run_child(served: Served, link: socket.socket, folder: Path) -> NoReturn:
    _prctl(PR_SET_CHILD_SUBREAPER, 1)
    os.chdir(folder)
    os.environ["TMPDIR"] = os.environ["PWD"] = tempfile.tempdir = str(folder)
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()
    serve(served, link)
    os._exit(0)


def _finish(link: socket.socket, folder: Path, how: str) -> None:
    with link:
        with suppress(OSError):  # The newline ends whatever the child was halfway through writing.
            link.send(b"\n" + frame(Message(ended=how)), socket.MSG_DONTWAIT)
        remove_tree(folder)


def _describe(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    return f"exited with code {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"


def _kill(pid: int) -> None:
    for send in (os.killpg, os.kill):  # It may not lead a group, or not yet.
        with suppress(OSError):
            send(pid, signal.SIGKILL)


def _end_children(spare: set[int]) -> None:
    while pids := _child_pids() - spare:  # Each round's orphans become this process's children.
        for pid in pids:
            _kill(pid)
        for pid in pids:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _child_pids() -> set[int]:
    me = os.getpid()
    with suppress(FileNotFoundError):  # Not every kernel is built with this file.
        return set(map(int, Path(f"/proc/{me}/task/{me}/children").read_bytes().split()))
    pids = set()
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb", buffering=0) as file:
            if int(file.read(512).rpartition(b")")[2].split(None, 2)[1]) == me:
                pids.add(int(name))
    return pids


def _read_only_files() -> list[int]:
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if read_only and stat.S_ISREG(os.fstat(descriptor).st_mode):
                found.append(descriptor)
    return found


def main(root_name: str, descriptor: str, folder_name: str | None = None) -> None:
    """With `folder_name`, be one rollout's server, loaded afresh because the template cannot fork."""
    root, worker = Path(root_name), socket.socket(fileno=int(descriptor))
    worker.set_inheritable(False)
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # Nothing watches the socket during the load.
    spec = codec.unpack((root / SPEC_FILE).read_bytes(), Spec)
    os.environ["SPT_NOENV"] = "1"
    setproctitle(f"rolloutd: tools {spec.name}")
    if folder_name is not None:
        _run_child(load(spec), worker, root / folder_name)
    try:
        served = load(spec)
    except BaseException as error:
        worker.send(codec.pack(Loaded(error=explain(error))))
        return
    _prctl(PR_SET_PDEATHSIG, 0)  # From here it outlives the worker for long enough to clean up.
    _prctl(PR_SET_CHILD_SUBREAPER, 1)
    template = Template(served, worker, root)
    gc.freeze()
    try:
        with suppress(ConnectionError):
            worker.send(codec.pack(Loaded(threads=template.threads)))
            template.run()
    finally:
        _end_children(spare=set())
        remove_tree(root)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # A thread that the server started must not keep this process alive.
