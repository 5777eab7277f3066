"""The frames of a native message: signature, header, payload. docs/wire.md is the specification."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from .codec import DecodeError, pack, unpack
from .errors import BadRequest, Refused
from .messages import Refusal

SIGNATURE = b"rolloutd/1"
SIGNATURE_PREFIX = b"rolloutd/"

DEFAULT_ADDRESS = "tcp://127.0.0.1:5000"
DEFAULT_TIMEOUT = 3600.0
MAX_REQUEST_BYTES = 64 * 2**20
MAX_REPLY_BYTES = 512 * 2**20
MAX_HEADER_BYTES = 8192
MAX_GROUP = 4096
MAX_NESTING = 64
WORK_METHODS = frozenset(("run_rollout", "run_group", "score", "tasks"))  # Those that a worker answers.

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Kind = Literal["ok", "failed", "refused", "cancelled", "generate", "probe"]


class Header(Struct, omit_defaults=True, gc=False):
    """All that the broker reads of a request."""

    id: Name
    method: Name
    env: Name | None = None
    task: Annotated[int, Meta(ge=0)] | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_GROUP)] = 1
    priority: Annotated[int, Meta(ge=-1000, le=1000)] = 0
    timeout: Annotated[float, Meta(gt=0, le=1e9)] | None = None  # Seconds left, so that clocks need not agree.
    tags: Annotated[tuple[Name, ...], Meta(max_length=16)] = ()
    policy_version: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    grouped: bool = False  # For score: the traces are one group.
    resent: Annotated[int, Meta(ge=0, le=2**31)] = 0  # How often it was sent before, on connections that were lost.
    spare: Annotated[int, Meta(ge=0, le=MAX_GROUP)] = 0  # Members to start beyond `n`. The slowest are dropped.


class ReplyHeader(Struct, gc=False):
    id: str
    kind: str  # A Kind, or one from a later release.


class _Addressed(Struct):
    id: Name


class Malformed(BadRequest):
    """A message is not a valid request. `request_id` is empty if even that could not be read."""

    def __init__(self, message: str, request_id: str = "") -> None:
        super().__init__(message)
        self.request_id = request_id


_decode_header = msgspec.msgpack.Decoder(Header).decode
_UNDECODABLE = (msgspec.DecodeError, ValueError, RecursionError, OverflowError)


def parse_request(frames: list[bytes]) -> Header:
    """The header of a message whose first frame starts with SIGNATURE_PREFIX."""
    if frames[0] != SIGNATURE:
        problem = f"wire version {frames[0][:32]!r} is unknown; this daemon speaks {SIGNATURE!r}"
    elif len(frames) != 3:
        problem = f"a request has 3 frames (signature, header, payload), not {len(frames)}"
    elif len(frames[1]) > MAX_HEADER_BYTES:
        raise Malformed(f"the header has {len(frames[1]):,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    elif len(frames[2]) > MAX_REQUEST_BYTES:
        problem = too_large(len(frames[2]))
    else:
        try:
            return _decode_header(frames[1])
        except _UNDECODABLE as error:
            problem = f"bad header: {error}"
    raise Malformed(problem, _salvage_id(frames))


def _salvage_id(frames: list[bytes]) -> str:
    if len(frames) < 2 or len(frames[1]) > MAX_HEADER_BYTES:
        return ""
    try:
        return msgspec.msgpack.decode(frames[1], type=_Addressed).id
    except _UNDECODABLE:
        return ""


def too_large(size: int) -> str:
    return f"the request has {size:,} bytes; the limit is 64 MiB. Give large inputs to the environment as files."


def parse_payload(payload: Any, kind: Any) -> Any:
    try:
        return unpack(payload, kind)
    except DecodeError as error:
        raise BadRequest(f"bad payload: {error}") from None


def check_nesting(value: Any, name: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [
            child
            for parent in level
            if isinstance(parent, (dict, list, tuple))
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return
    raise BadRequest(f"`{name}` is nested more than {MAX_NESTING} levels deep")


def reply_frames(request_id: str, kind: Kind, payload: bytes = b"") -> list[bytes]:
    return [SIGNATURE, pack(ReplyHeader(request_id, kind)), payload]


def refusal_frames(request_id: str, error: Refused) -> list[bytes]:
    return reply_frames(request_id, "refused", pack(Refusal(error.code, str(error), error.retry_after)))
