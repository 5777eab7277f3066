"""Logging: readable on a terminal, JSON elsewhere."""

import contextlib
import json
import logging
import os
import sys
import time
from typing import Any

import structlog

from ..protocol.text import printable


class _Stderr:
    """One write for each line, so that processes do not interleave, and no error when nobody is reading."""

    def msg(self, line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, line.encode(errors="backslashreplace") + b"\n")

    debug = info = warning = error = critical = exception = msg


class _FromLibraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = min(logging.CRITICAL, record.levelno // 10 * 10)
        structlog.get_logger().log(level, record.getMessage(), logger=record.name, exc_info=record.exc_info)


def _escape_controls(_: Any, __: str, event: Any) -> Any:
    return {name: printable(value) if isinstance(value, str) else value for name, value in event.items()}


def configure_logs(level: str = "info", style: str = "auto", **context: Any) -> None:
    """`context` goes on every line of this process."""
    terminal = sys.stderr.isatty()
    console = style == "console" or (style == "auto" and terminal)
    renderers: list[Any] = [structlog.processors.JSONRenderer(json.dumps)]
    if console:
        plain = structlog.dev.plain_traceback
        renderers = [_escape_controls, structlog.dev.ConsoleRenderer(colors=terminal, exception_formatter=plain)]
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            lambda _, __, event: context | dict(event),
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="%H:%M:%S" if console else "iso", utc=not console),
            structlog.processors.format_exc_info,  # Never rich's, which prints local variables, and so keys.
            *renderers,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Stderr(),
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
