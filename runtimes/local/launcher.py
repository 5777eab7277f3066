"""Forks a keeper for each socket that the worker sends, and ends when the worker does."""

import gc
import os
import signal
import socket
import sys
from contextlib import suppress

from . import wire
from .keeper import keep

_LAUNCHER = os.getpid()


def main() -> None:
    worker = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.umask(0o022)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, _reap)
    for number in signal.valid_signals():
        # A command would inherit an ignored signal, such as SIGHUP under nohup, but does not inherit a handler.
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    gc.freeze()
    with suppress(EOFError):
        while True:
            for fd in wire.receive(worker)[1]:
                with suppress(OSError):  # The worker sees its socket close, and fails that one sandbox.
                    if os.fork() == 0:
                        worker.close()
                        _become_keeper(fd)
                os.close(fd)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with suppress(ChildProcessError):
        while True:
            os.wait()


def _become_keeper(fd: int) -> None:
    try:
        # Closed before we exit, so that the worker does not wait while the kernel takes this process apart.
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fd) as channel,
            suppress(EOFError, BrokenPipeError),
        ):
            keep(channel)
    except BaseException:
        sys.excepthook(*sys.exc_info())  # type: ignore[arg-type]
    finally:
        os._exit(0)


def _reap(*_: object) -> None:
    if os.getpid() == _LAUNCHER:  # In a keeper, the signal only wakes its poll.
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
