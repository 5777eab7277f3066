"""The process that stands for one sandbox. A request is (id, method, arguments), and its reply (id, value)."""

import errno
import os
import resource
import select
import signal
import socket
import stat
import subprocess
import time
from contextlib import suppress
from typing import Any

from . import family, wire
from .confine import adopt_orphans, confine
from .identity import Ids, acting_as
from .private import Obstructed

_MEMORY_CHECK_SECONDS = 0.1
_EMPTY_CHECK_SECONDS = 2.0  # Most sandboxes stand empty most of the time, waiting for the model.
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_MANY_PROCESSES = 256  # for a sandbox with no limit of its own


class Keeper:
    """Of a sandbox that is only a folder."""

    def __init__(self, channel: socket.socket, plan: dict[str, Any]) -> None:
        self.channel = channel
        self.plan = plan
        self.running: dict[int, int] = {}  # pid: the request that started it
        self.marks: dict[int, int] = {}  # request: mark
        self.oom_kills: dict[int, int] = {}  # request: the host's count when it started
        self.memory_events: int | None = None
        self.spaces: list[int] = []  # the namespaces that a private view joins

    def enter(self, fds: list[int]) -> None:
        adopt_orphans()
        os.makedirs(self.plan["folder"], 0o700)
        os.mkdir(f"{self.plan['folder']}/work")
        os.mkdir(f"{self.plan['folder']}/tmp")

    def leave(self) -> None:
        self.kill_all()
        os.chdir("/")  # A shell complains if it starts in a folder that is gone.
        remove_folder(self.plan["folder"])

    def members(self) -> list[family.ProcessInfo]:
        return family.descendants()

    def check_path(self, path: str) -> None:
        inside = f"{self.plan['folder']}/"
        real = os.path.realpath(path)
        if not f"{real}/".startswith(inside) and (path.startswith(inside) or real != os.path.normpath(path)):
            raise OSError(errno.EACCES, "Leads out of the sandbox's folder")

    def serve(self) -> None:
        child_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        poll = select.poll()
        poll.register(child_ended, select.POLLIN)
        poll.register(self.channel, select.POLLIN)
        memory = self.plan.get("memory")
        due = time.monotonic() + _MEMORY_CHECK_SECONDS
        while True:
            for fd, _ in poll.poll(max(due - time.monotonic(), 0) * 1000 if memory else None):
                if fd == child_ended:
                    os.read(child_ended, 4096)
                    self.reap()
                else:
                    self.handle(*wire.receive(self.channel))
                    due = min(due, time.monotonic() + _MEMORY_CHECK_SECONDS)
            if memory and time.monotonic() >= due:
                family.hold_to(memory, members := self.members())
                due = time.monotonic() + (_MEMORY_CHECK_SECONDS if members else _EMPTY_CHECK_SECONDS)

    def handle(self, message: tuple[int, str, tuple[Any, ...]], fds: list[int]) -> None:
        request, method, arguments = message
        if method == "run":
            self.run(request, fds, *arguments)
        elif method == "spaces":
            wire.send(self.channel, (request, None), self.spaces)
        elif method == "open":
            path, write, ids = arguments
            try:
                with acting_as(ids):
                    fds = [self.open(path, write)]
            except OSError as error:
                self.reply(request, (error.errno, error.strerror))
            else:
                wire.send(self.channel, (request, None), fds)
        else:
            {"kill": self.kill, "kill_all": self.kill_all}[method](*arguments)
            self.reap()
            self.reply(request, None)
        for fd in fds:
            os.close(fd)

    def reply(self, request: int, value: Any) -> None:
        with suppress(BrokenPipeError):  # The next receive finds the worker gone.
            wire.send(self.channel, (request, value))

    def run(
        self, request: int, fds: list[int], argv: tuple[str, ...], env: dict[str, str], cwd: str, ids: Ids | None = None
    ) -> None:
        """Replies with the exit code, when there is one, or with the words for a fault of the host."""
        # Marks go down, as we can only lower the limit that the command inherits.
        mark = self.marks[request] = self.plan["mark"] - len(self.marks)
        resource.setrlimit(resource.RLIMIT_RTTIME, (mark, mark))
        oom_kills = self.count_oom_kills()
        stdin, stdout, stderr = fds
        try:
            with acting_as(ids):
                os.chdir(cwd)
                path = _find(argv[0], env["PATH"])
                # os.posix_spawn cannot start a session on every build of Python, such as conda-forge's.
                command = subprocess.Popen(argv, 0, path, stdin, stdout, stderr, env=env, start_new_session=True)
        except OSError as error:
            if error.errno in _SHORTAGES and not self.is_crowded():
                self.reply(request, f"the host could not start a command: {error.strerror}. Lower --slots")
                return
            os.write(fds[2], f"{str(error.filename or argv[0])[:500]}: {error.strerror}\n".encode(errors="replace"))
            self.reply(request, 127 if error.errno == errno.ENOENT else 126)
        else:
            command.returncode = 0  # `reap` collects the real status, so Popen must not.
            self.running[command.pid] = request
            self.oom_kills[request] = oom_kills

    def is_crowded(self) -> bool:
        """Whether its own processes explain a failed fork. Half will do, as a fork bomb's count goes up and down."""
        return 2 * sum(member.threads for member in self.members()) >= self.plan.get("processes", _MANY_PROCESSES)

    def count_oom_kills(self) -> int:
        if self.memory_events is None:
            return 0
        return int(os.pread(self.memory_events, 4096, 0).partition(b"oom_kill ")[2].partition(b"\n")[0] or 0)

    def reap(self) -> bool:
        """Reports the commands that have ended. False if we have no child left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self.ended(*ended)
        except ChildProcessError:
            return False
        return True

    def ended(self, pid: int, status: int) -> None:
        if pid in self.running:
            request, code = self.running.pop(pid), os.waitstatus_to_exitcode(status)
            before = self.oom_kills.pop(request)
            # The kernel does not say whom it killed, and a descendant's death looks like any other failure.
            if code and self.count_oom_kills() > before:
                self.reply(request, "the host ran out of memory, and may have killed a command. Lower --slots")
            else:
                self.reply(request, code if code >= 0 else 128 - code)

    def kill(self, request: int) -> None:
        # Whatever no other command's mark claims is this one's, so lowering a mark does not hide a process.
        others = {mark for other, mark in self.marks.items() if other != request}
        for pid, other in self.running.items():
            if other == request:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)  # First, or it could see a child die and exit as if in time.
                    os.killpg(pid, signal.SIGKILL)
        if any(family.mark_of(member) in others for member in self.members()):
            family.end(lambda: [member for member in self.members() if family.mark_of(member) not in others])
        else:
            self.kill_all()

    def kill_all(self) -> None:
        while self.reap() and family.end(self.members):  # Orphans come to us, so no child means no descendant.
            pass

    def open(self, path: str, write: bool) -> int:
        self.check_path(path)
        if write and not os.path.lexists(folder := os.path.dirname(path)):
            os.makedirs(folder, exist_ok=True)
        # O_NONBLOCK: opening a FIFO would wait for its other end.
        fd = os.open(path, os.O_NONBLOCK | os.O_NOCTTY | (os.O_WRONLY | os.O_CREAT if write else os.O_RDONLY), 0o644)
        try:
            found = os.fstat(fd)
            if stat.S_ISDIR(found.st_mode):
                raise OSError(errno.EISDIR, "Is a directory")
            # Files in /proc check the rights of whoever uses the descriptor, and the worker may be root.
            if not stat.S_ISREG(found.st_mode) or found.st_dev == os.stat("/proc").st_dev:
                raise OSError(errno.EINVAL, "Not a regular file")
            if write:
                os.ftruncate(fd, 0)
        except OSError:
            os.close(fd)
            raise
        return fd


class ConfinedKeeper(Keeper):
    """Of a bubblewrap sandbox."""

    lifeline: socket.socket | None = None

    def enter(self, fds: list[int]) -> None:
        if path := self.plan.get("memory_events"):
            self.memory_events = os.open(path, os.O_RDONLY)
        self.lifeline, self.spaces = confine(self.plan, fds)

    def leave(self) -> None:
        if self.lifeline:
            self.lifeline.close()  # Process 1 ends, the kernel kills the rest, and then bwrap ends.
            with suppress(ChildProcessError):
                while True:
                    os.wait()

    def members(self) -> list[family.ProcessInfo]:
        return [member for member in family.everyone() if member.pid != "1"]

    def check_path(self, path: str) -> None:
        """Any will do: we see no more than the sandbox does."""

    def ended(self, pid: int, status: int) -> None:
        # When a sandbox is killed from outside, so are its commands, and that must not pass for their result.
        if pid not in self.running or family.is_exiting("1"):
            raise EOFError
        super().ended(pid, status)

    def kill_all(self) -> None:
        # A scan of /proc can miss a process that keeps forking and exiting. kill(-1), from inside, cannot.
        while not self.kill_from_inside():
            if family.is_exiting("1"):
                raise EOFError
            family.end(self.members)  # The limit on processes left no room for ours.
            self.reap()
        family.end(self.members)

    def kill_from_inside(self) -> bool:
        try:
            pid = os.fork()
        except OSError:
            return False
        if pid == 0:
            with suppress(OSError):
                if os.getppid() == 0:  # Our parent is out of sight, so this is the sandbox's namespace.
                    os.kill(-1, signal.SIGKILL)
            os._exit(0)
        status = os.waitpid(pid, os.WUNTRACED)[1]
        if os.WIFSTOPPED(status):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        return status == 0


def keep(channel: socket.socket) -> None:
    """The whole life of a keeper. The first request holds the plan, and is answered with our pid or a complaint."""
    (request, _, (plan,)), fds = wire.receive(channel)
    keeper = (ConfinedKeeper if "bwrap" in plan else Keeper)(channel, plan)
    try:
        try:
            keeper.enter(fds)
        except Obstructed as error:
            keeper.reply(request, (error.errno, error.strerror, error.filename))
            return
        except OSError as error:
            keeper.reply(request, str(error))
            return
        keeper.reply(request, os.getpid())
        keeper.serve()
    finally:
        keeper.running.clear()  # What we kill now has no result.
        keeper.leave()


def remove_folder(folder: str) -> None:
    try:
        for path in (f"{folder}/work", f"{folder}/tmp", folder):
            os.rmdir(path)
    except OSError:  # Unlike shutil.rmtree, these cope with any depth, and with folders that deny their owner.
        script = 'rm -rf "$0" 2> /dev/null || { chmod -R u+rwX "$0"; rm -rf "$0"; }'
        os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", script, folder], {"PATH": os.defpath}), 0)


def _find(program: str, search: str) -> str:
    if "/" in program:
        return program
    for folder in search.split(":"):
        if os.access(path := os.path.join(folder, program), os.X_OK) and os.path.isfile(path):
            return path
    raise OSError(errno.ENOENT, "command not found", program)
