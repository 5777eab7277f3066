"""The template's side: a process that has loaded an environment, and forks and reaps its workers.

It has one thread, no event loop and no ZeroMQ context, as a fork would copy those in a broken state.
It speaks JSON, a message a line, with `launcher.Template`.
"""

import contextlib
import gc
import json
import os
import random
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import structlog

from . import linux as processes

log = structlog.get_logger()

DUMP_STACKS = signal.SIGUSR1
_DUMP_SECONDS = 0.05


class Control:
    """The template's end of the socket to its parent."""

    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(fileno=fd)
        self.socket.set_inheritable(False)
        self._unread = b""

    def send(self, **message: Any) -> None:
        with contextlib.suppress(OSError):  # The next read sees that the parent has gone.
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]]:
        data = self.socket.recv(2**16)
        if not data:
            raise EOFError
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [json.loads(line) for line in lines]


class ForkServer:
    def __init__(self, control: Control, mark: int, parent: int) -> None:
        self._control = control
        self._mark = mark
        self._workers: dict[int, tuple[str, int]] = {}  # pid: id and mark
        self._said_threads = False
        processes.set_mark(mark)
        processes.adopt_orphans()
        # The socket's end tells of the parent's death too, but not while an environment is slow to load.
        signal.signal(signal.SIGHUP, lambda *_: self.exit(0))
        processes.signal_on_parent_death(signal.SIGHUP, parent)

    def serve(self, work: Callable[[str], None], work_afresh: Callable[[str], None]) -> NoReturn:
        """`work` runs in a forked child. `work_afresh` must exec: it is for a template that holds threads."""
        gc.collect()
        gc.freeze()  # Or a worker's collector would write to, and so copy, every inherited page.
        self._wakeups = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeups[1], warn_on_full_buffer=False)
        poll = select.poll()
        poll.register(self._control.socket, select.POLLIN)
        poll.register(self._wakeups[0], select.POLLIN)
        try:
            while True:
                for fd, _ in poll.poll():
                    if fd == self._wakeups[0]:
                        os.read(fd, 4096)
                        self._reap()
                        continue
                    for order in self._control.receive():
                        if "kill" in order:
                            self._kill(order["kill"])
                        else:
                            self._spawn(order["spawn"], order["mark"], work if self._can_fork() else work_afresh)
        except (EOFError, ConnectionError):
            self.exit(0)

    def exit(self, status: int) -> NoReturn:
        for pid in self._workers:
            processes.send_signal(-pid, signal.SIGKILL)
            processes.send_signal(pid, signal.SIGKILL)
        processes.kill_marked({self._mark, *(mark for _, mark in self._workers.values())}.__contains__)
        # Reap them: in a container with no init, nobody else would.
        give_up = time.monotonic() + 1
        with contextlib.suppress(ChildProcessError):
            while time.monotonic() < give_up:
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    time.sleep(0.002)
        _exit(status)

    def _can_fork(self) -> bool:
        threads = processes.thread_count()
        if threads > 1 and not self._said_threads:
            self._said_threads = True
            log.warning(
                "loading the environment started threads, so workers are spawned afresh, which is slower than a fork. "
                "Start threads in setup() instead.",
                threads=threads,
            )
        return threads == 1

    def _spawn(self, worker: str, mark: int, work: Callable[[str], None]) -> None:
        template = os.getpid()
        _flush()
        try:
            pid = os.fork()
        except OSError as error:
            self._control.send(exited=worker, cause=f"could not be forked: {error}")
            return
        if pid:
            self._workers[pid] = worker, mark
            return
        try:
            self._become_worker(mark, template)
            work(worker)
        except BaseException:
            traceback.print_exc()
            _exit(1)
        _exit(0)

    def _become_worker(self, mark: int, template: int) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        processes.signal_on_parent_death(signal.SIGKILL, template)
        processes.set_mark(mark)
        os.setsid()
        self._control.socket.close()
        for fd in self._wakeups:
            os.close(fd)
        # Or every worker would draw the same numbers.
        random.seed()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()

    def _kill(self, worker: str) -> None:
        for pid, (name, _) in self._workers.items():
            if name == worker:
                processes.send_signal(pid, DUMP_STACKS)  # So that the log can say where it was stuck.
                time.sleep(_DUMP_SECONDS)
                processes.send_signal(pid, signal.SIGKILL)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = reaped
                if pid not in self._workers:
                    continue  # An orphan that we adopted.
                worker, mark = self._workers[pid]
                processes.send_signal(-pid, signal.SIGKILL)
                processes.kill_marked(mark.__eq__)
                del self._workers[pid]
                self._control.send(exited=worker, cause=processes.describe_exit(os.waitstatus_to_exitcode(status)))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            stream.flush()


def _exit(status: int) -> NoReturn:
    """At once: a normal exit would wait for the environment's threads."""
    _flush()
    os._exit(status)
