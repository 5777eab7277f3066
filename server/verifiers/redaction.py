"""Keeps keys out of a hosted environment's errors and logs: an endpoint quotes one that it rejects, and verifiers
passes its answer on."""

import logging
from collections.abc import Iterable
from typing import Any

SHORTEST = 8  # Shorter ones are placeholders, which are also words.
REMEMBERED = 256

_secrets: dict[str, None] = {}  # The most recently used come last.


def remember(secrets: Iterable[str | None]) -> None:
    for secret in secrets:
        if secret and len(secret) >= SHORTEST:
            _secrets.pop(secret, None)
            _secrets[secret] = None
    while len(_secrets) > REMEMBERED:
        del _secrets[next(iter(_secrets))]


def holds_secret(data: bytes) -> bool:
    return any(secret.encode() in data for secret in _secrets)


def redacted(text: str) -> str:
    for secret in list(_secrets):  # A copy, since threads log too.
        text = text.replace(secret, "[redacted]")
    return text


def errors_redacted(value: Any, in_error: bool = False) -> Any:
    """Only errors are changed. What the model read and wrote must stay as it was."""
    if isinstance(value, dict):
        return {key: errors_redacted(item, in_error or key in ("error", "errors")) for key, item in value.items()}
    if isinstance(value, list):
        return [errors_redacted(item, in_error) for item in value]
    return redacted(value) if in_error and isinstance(value, str) else value


def redact_logs() -> None:
    """At the source of every record, since verifiers has handlers of its own."""
    make = logging.getLogRecordFactory()

    def make_redacted(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        try:
            text = logging.Formatter().format(record)  # With the traceback.
        except (TypeError, ValueError):
            return record
        if (safe := redacted(text)) != text:
            record.msg, record.args, record.exc_info, record.exc_text = safe, (), None, None
        return record

    logging.setLogRecordFactory(make_redacted)
