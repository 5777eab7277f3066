"""A rollout's answered model calls, kept by the broker so that a rerun after a worker's death need not sample them."""

import asyncio
import hashlib
from collections import deque
from contextlib import suppress

from msgspec import Struct

from ..protocol.arrays import Arrays
from ..protocol.codec import EncodeError, pack, to_json, unpack
from ..protocol.job import Job
from ..protocol.tokens import VersionSpan
from ..protocol.trace import Message
from .call import ModelCall
from .completion import ABORT, Completion, Sampled
from .prefixes import PrefixCache
from .tokens.rows import WIDTH, common_ids

# A first answer that came this quickly is sent only if its rollout lasts a little longer. Most short ones do not.
_QUICK_CALL = 0.5
_DELAY = 0.05
_NAMES_THE_CALLER = ("metadata", "prompt_cache_key", "safety_identifier", "user")  # An agent makes these up anew.


class _LogEntry(Struct, array_like=True, gc=False):
    key: bytes  # A digest of all that was asked.
    number: int  # Of the call. An entry replaces an earlier one with its number, which held an aborted part.
    elapsed: float  # The rollout's own time, at the answer.
    trained: bool
    message: Message
    finish_reason: str | None
    input_tokens: int
    output_tokens: int
    versions: list[VersionSpan]
    no_tokens: str | None = None
    # The prompt's ids are the first `shared` of the previous entry's prompt and answer, then `prompt_tail`.
    shared: int = 0
    prompt_tail: bytes | None = None
    token_ids: bytes = b""
    logprobs: bytes = b""
    arrays: Arrays = {}


class CallLog:
    """One member's log. An answer is replayed once, and only for exactly the call that it answered."""

    __slots__ = ("_count", "_cursor", "_delayed", "_digests", "_job", "_last_ids", "_member", "_saved", "_unused")

    def __init__(self, job: Job, member: int = 0) -> None:
        self._job, self._member = job, member
        self._saved: list[_LogEntry] = [unpack(entry, _LogEntry) for entry in job.saved_calls.pop(member, ())]
        self._count = len(self._saved)
        self._unused: dict[bytes, deque[int]] = {}  # Indexes into `_saved`, by key.
        self._cursor = -1, b""  # An index, and the ids of that entry's prompt and answer.
        self._last_ids = b""
        self._digests: PrefixCache[bytes] = PrefixCache()
        self._delayed: tuple[asyncio.TimerHandle, ModelCall, Completion, float] | None = None
        if self._saved:
            for index in {entry.number: index for index, entry in enumerate(self._saved)}.values():
                self._unused.setdefault(self._saved[index].key, deque()).append(index)
            self._last_ids = self._ids_of(self._count - 1)

    def take(self, call: ModelCall) -> tuple[Completion, float] | None:
        """The saved answer to a call, with the rollout's time at that answer. It may be an aborted call's start."""
        if self._delayed:
            self._send_delayed()
        if not self._unused or not (indexes := self._unused.get(key := self._key(call))):
            return None
        entry = self._saved[index := indexes.popleft()]
        if not indexes:
            del self._unused[key]
        call.number = entry.number
        completion = Completion(entry.message, entry.finish_reason, entry.input_tokens, entry.output_tokens)
        completion.versions, completion.tokens = entry.versions, entry.no_tokens
        if entry.prompt_tail is not None:
            ids = self._ids_of(index)
            prompt_ids = ids[: len(ids) - len(entry.token_ids)]
            completion.tokens = Sampled(prompt_ids, entry.token_ids, entry.logprobs, entry.arrays)
        return completion, entry.elapsed

    def drop_unused(self) -> int:
        """Forget the trained answers whose prompts did not come again, and give their sampled tokens."""
        keys = [key for key, indexes in self._unused.items() if self._saved[indexes[0]].trained]
        return sum(self._saved[index].output_tokens for key in keys for index in self._unused.pop(key))

    def add(self, call: ModelCall, completion: Completion, elapsed: float) -> None:
        if self._delayed:
            self._send_delayed()
        may_be_all = not (self._count or completion.finish_reason == ABORT or completion.message.get("tool_calls"))
        if may_be_all and elapsed < _QUICK_CALL and not self._job.trainer.policy:
            timer = asyncio.get_running_loop().call_later(_DELAY, self._send_delayed)
            self._delayed = timer, call, completion, elapsed
        else:
            self._send(call, completion, elapsed)

    def close(self) -> None:
        if self._delayed:
            self._delayed[0].cancel()
            self._delayed = None

    def _send_delayed(self) -> None:
        if delayed := self._delayed:
            self.close()
            self._send(*delayed[1:])

    def _send(self, call: ModelCall, completion: Completion, elapsed: float) -> None:
        oldest = min((version for _, _, version in completion.versions), default=None) if call.trained else None
        data = b""
        if self._job.logs_calls:
            with suppress(EncodeError):  # The trace cannot be encoded either, and will say so.
                data = self._encode(call, completion, elapsed)
        self._job.on_call(self._member, data, oldest)

    def _encode(self, call: ModelCall, answer: Completion, elapsed: float) -> bytes:
        call.number = self._count if call.number is None else call.number
        counts = answer.input_tokens, answer.output_tokens
        entry = _LogEntry(
            self._key(call),
            call.number,
            elapsed,
            call.trained,
            answer.message,
            answer.finish_reason,
            *counts,
            answer.versions,
        )
        ids = self._last_ids
        if isinstance(tokens := answer.tokens, Sampled):
            entry.shared = common_ids(tokens.prompt_ids, ids)
            entry.prompt_tail = tokens.prompt_ids[entry.shared * WIDTH :]
            entry.token_ids, entry.logprobs, entry.arrays = tokens.token_ids, tokens.logprobs, tokens.arrays
            ids = tokens.prompt_ids + tokens.token_ids
        else:
            entry.no_tokens = tokens
        data = pack(entry)
        self._count, self._last_ids = self._count + 1, ids
        return data

    def _ids_of(self, index: int) -> bytes:
        """Entries are mostly replayed in order, so only one is held in full. All of them would take quadratic room."""
        start, ids = self._cursor if self._cursor[0] <= index else (-1, b"")
        whole = bytearray(ids)
        for entry in self._saved[start + 1 : index + 1]:
            if entry.prompt_tail is not None:
                whole[entry.shared * WIDTH :] = entry.prompt_tail + entry.token_ids
        self._cursor = index, bytes(whole)
        return self._cursor[1]

    def _key(self, call: ModelCall) -> bytes:
        settings = {name: value for name, value in call.settings().items() if name not in _NAMES_THE_CALLER}
        digests = self._digests.find(call.messages)  # Each covers the messages up to its own.
        try:
            for message in call.messages[len(digests) :]:
                digests.append(_digest([digests[-1:], message]))
            self._digests.keep(call.messages, digests)
            return _digest([call.model.name, call.trained, call.chat, settings, call.tools, digests[-1:]])
        except EncodeError:  # Such a call fails when it is sent, with a better message.
            return b""


def _digest(value: object) -> bytes:
    return hashlib.sha256(to_json(value)).digest()
