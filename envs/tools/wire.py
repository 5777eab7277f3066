"""What a worker, a tool server's template and its children say to each other."""

from typing import Any

from msgspec import Struct

from ...protocol import codec

SPEC_FILE = "spec"
MAX_MESSAGE_BYTES = 64 * 2**20


class Spec(Struct):
    """Where a tool server's code is."""

    name: str  # Its qualified name in the module.
    module: str
    file: str | None = None
    code: bytes | None = None  # The file as the environment loaded it: a later edit must wait for a reload.
    path: list[str] = []
    options: dict[str, Any] = {}


class Loaded(Struct):
    """The template's only message."""

    threads: int = 1
    error: str | None = None


class Listed(Struct):
    name: str
    description: str
    parameters: dict[str, Any]


class Call(Struct):
    name: str
    arguments: dict[str, Any]
    by_model: bool  # The model gets text; the environment gets the value.
    deadline: float | None = None  # By `time.monotonic`, which all processes share.
    id: int = 0


class Result(Struct):
    value: Any
    failed: bool = False  # The tool's own error, and `value` is its text.
    late: bool = False  # It was stopped at the call's deadline.


class Message(Struct, omit_defaults=True):
    """From a child: its tools, once, and then results. From the template, last: how the child ended."""

    tools: list[Listed] | None = None
    pid: int = 0
    id: int = 0
    result: Result | None = None
    fault: str | None = None  # The server is broken.
    ended: str | None = None


def frame(message: Call | Message) -> bytes:
    line = codec.to_json(message)
    if len(line) > MAX_MESSAGE_BYTES:
        raise codec.EncodeError(f"it takes {len(line)} bytes, and the limit is {MAX_MESSAGE_BYTES}")
    return line + b"\n"
