"""Keeps declared secrets out of what this process, and the programs that it starts, print to the daemon's log."""

import io
import logging
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from ..protocol.redaction import conceal, declared

MAX_LINE = 2**20


class _ConcealingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(conceal(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def conceal_prints() -> None:
    """Covers `print` and logging's stream handlers. Call it before code that may keep a stream of its own is loaded."""
    wrapped: dict[Any, Any] = {stream: _ConcealingStream(stream) for stream in (sys.stdout, sys.stderr)}
    sys.stdout, sys.stderr = wrapped[sys.stdout], wrapped[sys.stderr]
    for handler in logging.root.handlers:
        if isinstance(handler, logging.StreamHandler) and handler.stream in wrapped:
            handler.setStream(wrapped[handler.stream])


@contextmanager
def child_stderr() -> Iterator[TextIO]:
    """The stream to give a program as its stderr. With secrets it is a pipe, which a thread copies until it closes."""
    stderr = sys.__stderr__ or sys.stderr
    if not declared():
        yield stderr
        return
    reading, writing = os.pipe()

    def copy() -> None:
        with open(reading, "rb") as pipe:
            while line := pipe.readline(MAX_LINE):
                with suppress(OSError):
                    os.write(stderr.fileno(), conceal(line))

    with io.TextIOWrapper(io.FileIO(writing, "w")) as stream:
        threading.Thread(target=copy, name="rolloutd-stderr", daemon=True).start()
        yield stream
