"""Logging: readable on a terminal, JSON elsewhere."""

import contextlib
import json
import logging
import os
import select
import stat
import sys
import time
from typing import Any

import structlog

from ...protocol.redaction import conceal
from ...protocol.wording import printable


class _Stderr:
    """Drops lines while nobody reads them: a full pipe must not stop the daemon."""

    def __init__(self) -> None:
        self._patience = 1.0

    def msg(self, line: str) -> None:
        data = conceal(line).encode(errors="backslashreplace") + b"\n"
        with contextlib.suppress(OSError):
            # One write where possible, so that processes do not interleave. A pipe promises room for only so much.
            step = len(data) if stat.S_ISREG(os.fstat(2).st_mode) else select.PIPE_BUF
            for start in range(0, len(data), step):
                writable = select.select([], [2], [], self._patience)[1]
                self._patience = 1.0 if writable else 0.0
                if not writable:
                    return
                os.write(2, data[start : start + step])

    debug = info = warning = error = critical = exception = msg


_STDERR = _Stderr()
_context: dict[str, Any] = {}


class _FromLibraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = min(logging.CRITICAL, record.levelno // 10 * 10)
        structlog.get_logger().log(level, record.getMessage(), logger=record.name, exc_info=record.exc_info)


def _escape_controls(_: Any, __: str, event: Any) -> Any:
    return {name: printable(value) if isinstance(value, str) else value for name, value in event.items()}


def add_log_context(**context: Any) -> None:
    """Put these fields on every line of this process."""
    _context.update(context)


def configure_logs(level: str = "info", style: str = "auto", **context: Any) -> None:
    add_log_context(**context)
    terminal = sys.stderr.isatty()
    console = style == "console" or (style == "auto" and terminal)
    renderers: list[Any] = [structlog.processors.JSONRenderer(json.dumps)]
    if console:
        plain = structlog.dev.plain_traceback
        renderers = [_escape_controls, structlog.dev.ConsoleRenderer(colors=terminal, exception_formatter=plain)]
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            lambda _, __, event: _context | dict(event),
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="%H:%M:%S" if console else "iso", utc=not console),
            structlog.processors.format_exc_info,  # Never rich's, which prints local variables, and so keys.
            *renderers,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _STDERR,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_FromLibraries()], force=True)


class Throttle:
    """Lets a few lines of each kind through in each period, and counts the rest into the next that passes."""

    def __init__(self, lines: int = 5, seconds: float = 10.0) -> None:
        self._lines, self._seconds = lines, seconds
        self._kinds: dict[str, tuple[float, int]] = {}

    def warning(self, event: str, **fields: Any) -> None:
        now = time.monotonic()
        since, count = self._kinds.get(event, (now, 0))
        if now - since > self._seconds:
            if count > self._lines:
                fields["suppressed"] = count - self._lines
            since, count = now, 0
        self._kinds[event] = since, count + 1
        if count < self._lines:
            structlog.get_logger().warning(event, **fields)
