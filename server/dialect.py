"""How a client's frames become a request, and the broker's own replies become frames."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Union

from msgspec import Raw

from ..protocol.codec import pack
from ..protocol.errors import Refused
from ..protocol.frames import Header, parse_payload, parse_request, refusal_frames, reply_frames
from ..protocol.job import failed_traces
from ..protocol.messages import Failed, RunRequest

if TYPE_CHECKING:
    from .verifiers.dialects import StockDialect


class NativeDialect:
    """Each method but `parse` gives the frames of one message. verifiers' dialects have the same methods."""

    name = None  # A worker gets it with the payload, and words its reply to match.

    def parse(self, frames: list[bytes]) -> tuple[Header, bytes]:
        """A header with a native method, and a payload: for `cancel`, a packed CancelRequest. Raises Malformed."""
        return parse_request(frames), frames[2]

    def answer(self, header: Header, value: Any) -> list[bytes]:
        """`value` is a Health, an EnvInfo or a Status; for `cancel`, how many requests it ended."""
        return reply_frames(header.id, "ok", pack(value))

    def refusal(self, request_id: str, error: Refused) -> list[bytes]:
        return refusal_frames(request_id, error)

    def traces(self, header: Header, parts: list[bytes]) -> list[bytes]:
        """The reply to a request that ran. A worker has encoded each member's trace as one of `parts`."""
        return reply_frames(header.id, "ok", pack([Raw(part) for part in parts]))

    def failure(self, header: Header, payload: bytes, failed: Failed, parts: Mapping[int, bytes] = {}) -> list[bytes]:
        """The reply to a request that failed. The members in `parts` had finished, and keep their traces."""
        if not parts:
            return reply_frames(header.id, "failed", pack(failed))
        # The only time that the broker reads a payload. A worker has read it before, so it is well formed.
        traces = failed_traces(failed, header, parse_payload(payload, RunRequest))
        return self.traces(header, [parts.get(member) or pack(trace) for member, trace in enumerate(traces)])

    def cancelled(self, header: Header) -> list[bytes]:
        return reply_frames(header.id, "cancelled")

    def probe(self) -> list[bytes]:
        """A message that the client ignores. It is sent only after a connection has closed, to see whose it was."""
        return reply_frames("", "probe")


Dialect = Union[NativeDialect, "StockDialect"]
NATIVE = NativeDialect()


def dialect_named(name: str | None) -> Dialect:
    if name is None:
        return NATIVE
    from .verifiers.dialects import DIALECTS

    return DIALECTS[name]
