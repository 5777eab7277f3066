"""The format of a recording, and of saved traces: JSON Lines with a trace on each. docs/recording.md specifies it."""

import codecs
import re
from enum import IntEnum
from typing import Any

import msgspec

from .codec import DecodeError, from_json, to_json
from .errors import SetupError
from .redaction import conceal
from .trace import Trace

FORMAT = 1
MANIFEST = "recording.json"
SEGMENT = re.compile(r"traces-(\d+)\.jsonl")
# Bytes of one field of a task. Hidden tests can take megabytes, and every rollout would repeat them.
MAX_FIELD = 65_536


class Recorded(IntEnum):
    """What a daemon records of each trace."""

    NOTHING = 0
    TEXT = 1
    TOKENS = 2


def check_manifest(data: bytes, path: object) -> None:
    """Raises SetupError unless this release can read the recording that it describes."""
    try:
        found = from_json(data.removeprefix(codecs.BOM_UTF8), dict).get("format")
    except DecodeError:
        raise SetupError(f'{path} is damaged. It should hold {{"format": {FORMAT}}}.') from None
    if found != FORMAT:
        raise SetupError(f"{path} has format {found!r}, and this release reads {FORMAT}. Upgrade rolloutd.")


def segment_name(number: int) -> str:
    return f"traces-{number:06}.jsonl"


def encode_trace(trace: Trace, *, tokens: bool) -> bytes:
    """A JSON object. Without tokens, the turns still say which row each belongs to."""
    if trace.token_rows and not tokens:
        trace = msgspec.structs.replace(trace, token_rows=[], no_tokens="they were left out when it was saved")
    return to_json(trace)


def group_lines(traces: list[bytes], group: str, weight: float = 1.0) -> bytes:
    """The lines of encoded traces. `weight` is how many groups this one stands for, in a sample."""
    head = b'{"group":"%b","weight":%r,' % (group.encode(), weight)
    return b"".join([part for trace in traces for part in (head, memoryview(trace)[1:], b"\n")])


def decode_trace(data: bytes) -> Trace:
    """Raises ValueError."""
    fields = from_json(data, dict[str, Any])
    for name in ("rewards", "metrics"):
        if isinstance(scores := fields.get(name), dict):  # JSON turns NaN into null.
            fields[name] = {key: float("nan") if value is None else value for key, value in scores.items()}
    return msgspec.convert(fields, Trace)


def saved_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A task's fields as they are saved beside its index: without secrets, and with only the start of a large one."""
    saved = {}
    for name, value in conceal(fields).items():
        if (size := len(data := to_json(value))) > MAX_FIELD:
            start = value[:1000] if isinstance(value, str) else data[:1000].decode(errors="ignore")
            value = f"[{size:,} bytes, which start with:]\n{start}"
        saved[name] = value
    return saved
