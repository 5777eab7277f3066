"""The program of a template: a process that loads code once, then forks children and cleans up after each.

It has one thread, no event loop and no ZeroMQ context, as a fork would copy those in a broken state.
`template.Template` is the parent's side.
"""

import gc
import io
import math
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from ..protocol.codec import pack, unpack
from ..protocol.errors import SetupError
from ..protocol.redaction import conceal
from ..protocol.wording import format_traceback
from . import linux
from .helper import connect_to_parent
from .template import Exited, Forked, ForkOrder, KillOrder, Loaded, LoadFailed, LoadOrder, TemplateOrder

THREAD_GRACE = 3.0  # Seconds for the threads that a load started to end.
_IDLE_SECONDS = 5.0
_AFRESH = "afresh"


class Program(Protocol):
    """What a template runs. It is made from the `spec` that the parent gave."""

    def load(self) -> Any:
        """Load the code, and give what the parent should know of it."""

    def load_more(self) -> None:
        """Load what children have turned out to need. Called before each fork, and while idle."""

    def run(self, name: str, link: socket.socket | None) -> None:
        """One child's life. In a child that was started afresh, `load` has not been called."""

    def clean_up(self, name: str | None) -> None:
        """Remove what a dead child left, or with None what the template leaves."""


@dataclass(slots=True)
class _Child:
    name: str
    mark: int | None
    kill_at: float = math.inf


def run_template(make_program: Callable[[bytes], Program]) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Or an environment's print() would reach a log file hours late.
        sys.stdout.reconfigure(line_buffering=True)
    if sys.argv[-1] != _AFRESH:
        ForkServer(make_program).serve()
    with open(int(sys.argv[-2]), "rb") as file:
        spec, name, descriptor = unpack(file.read())
    _run_child(lambda: make_program(spec).run(name, descriptor and socket.socket(fileno=descriptor)))


def describe_failure(error: BaseException) -> str:
    return conceal(str(error)) if isinstance(error, SetupError) else format_traceback(error).rstrip()


class ForkServer:
    def __init__(self, make_program: Callable[[bytes], Program]) -> None:
        self._parent = connect_to_parent(TemplateOrder, signal.SIGHUP)
        self._order: LoadOrder = self._parent.receive()
        self._program = make_program(self._order.spec)
        self._children: dict[int, _Child] = {}  # By pid.
        self._started_by_load: set[int] = set()
        linux.set_mark(self._order.mark)
        linux.adopt_orphans()
        # The socket's close tells of the parent's death too, but nothing reads the socket during the load.
        signal.signal(signal.SIGHUP, lambda *_: self._exit(0))

    def serve(self) -> NoReturn:
        try:
            info = self._program.load()
        except BaseException as error:  # sys.exit() on import too.
            self._parent.send(LoadFailed(describe_failure(error)))
            self._exit(1)
        give_up = time.monotonic() + THREAD_GRACE
        gc.collect()  # An executor that the load dropped ends its threads only when it is collected.
        while linux.thread_count() > 1 and time.monotonic() < give_up:
            time.sleep(0.01)
        linux.prepare_to_share_memory()
        self._started_by_load = linux.child_pids(os.getpid())
        self._wakeups = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeups[1], warn_on_full_buffer=False)
        self._parent.send(Loaded(info, linux.thread_count()))
        with suppress(EOFError):
            self._obey()
        self._exit(0)

    def _obey(self) -> None:
        poll = select.poll()
        poll.register(self._parent.socket, select.POLLIN)
        poll.register(self._wakeups[0], select.POLLIN)
        while True:
            while self._parent.inbox:
                order = self._parent.inbox.popleft()
                self._kill(order) if isinstance(order, KillOrder) else self._fork(order)
            next_kill = self._kill_overdue()
            events = poll.poll(1000 * min(next_kill, _IDLE_SECONDS))
            if not events and next_kill == math.inf:
                self._program.load_more()
            for descriptor, _ in events:
                if descriptor == self._wakeups[0]:
                    os.read(descriptor, 4096)
                    self._reap()
                else:
                    self._parent.read()

    def _fork(self, order: ForkOrder) -> None:
        link = self._parent.passed.popleft() if order.linked and self._parent.passed else None
        self._program.load_more()
        template, can_fork = os.getpid(), linux.thread_count() == 1
        _flush()
        try:
            if order.linked and link is None:
                raise OSError("the template has no descriptor free")
            pid = os.fork()
        except OSError as error:
            self._parent.send(Exited(order.name, f"could not be forked: {error}"))
        else:
            if pid == 0:
                _run_child(lambda: self._become_child(order, link, template, can_fork))
            self._children[pid] = _Child(order.name, order.mark)
            self._parent.send(Forked(order.name, pid))
        if link:
            link.close()

    def _become_child(self, order: ForkOrder, link: socket.socket | None, template: int, can_fork: bool) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        linux.signal_on_parent_death(signal.SIGKILL, template)
        os.setsid()
        if not linux.set_mark(order.mark):
            linux.adopt_orphans()  # With no mark on them, its orphans would pass for a dead child's.
        self._parent.close()
        for descriptor in self._wakeups:
            os.close(descriptor)
        if not can_fork:  # A fork of a process with threads may hold their locks.
            _start_afresh(self._order.spec, order.name, link)
        linux.unshare_file_positions()
        for name in ("random", "numpy.random", "torch"):  # Or every child would draw the same numbers.
            if generator := sys.modules.get(name):
                generator.seed()
        self._program.run(order.name, link)

    def _kill(self, order: KillOrder) -> None:
        for pid, child in self._children.items():
            if child.name == order.name:
                child.kill_at = min(child.kill_at, time.monotonic() + order.after)
                if order.warning:
                    linux.send_signal(pid, order.warning)

    def _kill_overdue(self) -> float:
        """Gives the seconds until the next kill."""
        now = time.monotonic()
        for pid, child in self._children.items():
            if child.kill_at <= now:
                child.kill_at = math.inf
                linux.kill_group(pid)
        return min((child.kill_at for child in self._children.values()), default=math.inf) - now

    def _reap(self) -> None:
        ended: list[tuple[_Child, int]] = []
        with suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = reaped
                self._started_by_load.discard(pid)
                if pid in self._children:
                    linux.send_signal(-pid, signal.SIGKILL)
                    ended.append((self._children.pop(pid), status))
        if ended:
            live_marks = {self._order.mark, *(child.mark for child in self._children.values())} - {None}
            _end_orphans({child.mark for child, _ in ended}, self._children.keys() | self._started_by_load, live_marks)
        for child, status in ended:
            self._program.clean_up(child.name)
            self._parent.send(Exited(child.name, linux.describe_exit(os.waitstatus_to_exitcode(status))))

    def _exit(self, status: int) -> NoReturn:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        _end_orphans({self._order.mark, *(child.mark for child in self._children.values())}, set(), ())
        self._program.clean_up(None)
        _exit(status)


def _end_orphans(dead_marks: set[int | None], spared: set[int], live_marks: Container[int | None]) -> None:
    """Kill the processes with a dead mark, and our children but those that are spared by pid or by mark."""
    if dead_marks != {None}:
        linux.kill_marked(dead_marks.__contains__)
    give_up = time.monotonic() + 1  # One that is stuck in the kernel must not hold up the template.
    while time.monotonic() < give_up:  # Each round's orphans become our children.
        orphans = [pid for pid in linux.child_pids(os.getpid()) - spared if linux.mark_of(pid) not in live_marks]
        if not orphans:
            return
        for pid in orphans:
            linux.kill_group(pid)
        time.sleep(0.001)
        for pid in orphans:
            with suppress(ChildProcessError):  # We reap them: in a container with no init, nobody else would.
                os.waitpid(pid, os.WNOHANG)


def _start_afresh(spec: bytes, name: str, link: socket.socket | None) -> NoReturn:
    file = os.memfd_create("spec", flags=0)  # The spec can hold a key, so it goes by neither argument nor variable.
    os.pwrite(file, pack((spec, name, link and link.fileno())), 0)
    if link:
        link.set_inheritable(True)
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:-2], str(file), _AFRESH])


def _run_child(life: Callable[[], None]) -> NoReturn:
    try:
        life()
    except BaseException:
        traceback.print_exc()
        _exit(1)
    _exit(0)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, RuntimeError):
            stream.flush()


def _exit(status: int) -> NoReturn:
    """Exit at once. A normal exit would wait for the threads that the loaded code started."""
    _flush()
    os._exit(status)
