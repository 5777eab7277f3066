"""How a client's frames become a request, and the broker's own replies become frames."""

from typing import Any, Protocol

from ..protocol.codec import pack
from ..protocol.errors import Refused
from ..protocol.frames import Header, parse_request, refusal_frames, reply_frames
from ..protocol.messages import Failed


class Dialect(Protocol):
    """Each method but `parse` gives the frames of one message."""

    @property
    def name(self) -> str | None:
        """None for the native one. A worker gets it with the payload, and words its reply to match."""

    def parse(self, frames: list[bytes]) -> tuple[Header, bytes]:
        """A header with a native method, and a payload: for `cancel`, a packed CancelRequest. Raises Malformed."""
        ...

    def answer(self, header: Header, value: Any) -> list[bytes]:
        """`value` is a Health, an EnvInfo or a Status; for `cancel`, how many requests it ended."""
        ...

    def refusal(self, request_id: str, error: Refused) -> list[bytes] | None:
        """None if there is nobody to answer."""
        ...

    def failure(self, header: Header, payload: bytes, failed: Failed) -> list[bytes]: ...

    def cancelled(self, header: Header) -> list[bytes]: ...

    def probe(self) -> list[bytes]:
        """A message that the client ignores. It is sent only after a connection has closed, to see whose it was."""
        ...


class Native:
    name = None

    def parse(self, frames: list[bytes]) -> tuple[Header, bytes]:
        return parse_request(frames), frames[2]

    def answer(self, header: Header, value: Any) -> list[bytes]:
        return reply_frames(header.id, "ok", pack(value))

    def refusal(self, request_id: str, error: Refused) -> list[bytes]:
        return refusal_frames(request_id, error)

    def failure(self, header: Header, payload: bytes, failed: Failed) -> list[bytes]:
        return reply_frames(header.id, "failed", pack(failed))

    def cancelled(self, header: Header) -> list[bytes]:
        return reply_frames(header.id, "cancelled")

    def probe(self) -> list[bytes]:
        return reply_frames("", "probe")


NATIVE = Native()


def dialect_named(name: str | None) -> Dialect:
    if name is None:
        return NATIVE
    from .verifiers.dialects import DIALECTS

    return DIALECTS[name]
