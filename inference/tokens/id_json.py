"""A prompt's ids as JSON. Encoding all of them at each turn would cost more than the rest of a long rollout."""

from typing import NamedTuple

from msgspec import Raw

from ...protocol.codec import to_json
from ...protocol.tokens import unpack_ids
from .rows import WIDTH, common_ids

_BLOCK = 512 * WIDTH
_ECHO = b'"prompt_token_ids":'


class JsonIds(NamedTuple):
    length: int
    text: bytes

    @property
    def raw(self) -> Raw:
        return Raw(self.text)

    def without_echo(self, reply: bytes) -> bytes:
        """An engine's reply, with null in place of an exact copy of these ids. Any other copy stays, to be checked."""
        start = reply.find(_ECHO + b"[") + len(_ECHO)
        if start < len(_ECHO) or not reply.startswith(self.text, start):
            return reply
        return reply[:start] + b"null" + reply[start + len(self.text) :]


class IdEncoder:
    """Keeps a conversation's last prompt as blocks of JSON, and encodes only the blocks that have changed."""

    def __init__(self) -> None:
        self._ids = b""
        self._blocks: list[bytes] = []

    def encode(self, ids: bytes) -> JsonIds:
        kept = common_ids(ids, self._ids) * WIDTH // _BLOCK
        changed = (ids[start : start + _BLOCK] for start in range(kept * _BLOCK, len(ids), _BLOCK))
        self._blocks[kept:] = [to_json(unpack_ids(block))[1:-1] for block in changed]
        self._ids = ids
        return JsonIds(len(ids) // WIDTH, b"[%b]" % b",".join(self._blocks))
