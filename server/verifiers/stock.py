"""What a hosted environment offers, whichever verifiers release runs it."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack

from ...protocol.messages import ModelSpec
from ...protocol.redaction import errors_redacted, holds_secret
from ...protocol.trace import Trace
from .to_native import episode_of, reward_fault, scoring_error, summary
from .wire import Record, readable, succeeded

# All that is passed on of a request's client config, so that a field of a later release cannot read a variable.
CLIENT_OPTIONS = ("type", "timeout", "renderer", "renderer_model_name", "pool_size", "multiplex")
TRACE_HEADER = "X-Session-ID"  # In which verifiers sends the model a trace's id.

SendDelta = Callable[[bytes], Awaitable[None]]


@dataclass(frozen=True, slots=True, repr=False)
class Policy:
    """The model that a request wants played."""

    spec: ModelSpec  # Checked against the operator's rules. It alone decides the URL, the key and the headers.
    sampling: Record
    client: Record  # The stock config as the request gave it, for its other options and to echo in the reply.

    def safe_client(self, key_variable: str) -> Record:
        """The stock config, in which no field makes verifiers read the daemon's variables or its Prime login."""
        options = {key: value for key, value in self.client.items() if key in CLIENT_OPTIONS}
        return {"type": "eval", **options, "base_url": self.spec.base_url, "api_key_var": key_variable}


class StockReply(NamedTuple):
    body: bytes  # What the stock server would send.
    summaries: list[Trace]  # One for each rollout.
    episodes: Callable[[], list[Record]]  # As `run` gives them. Only a recording pays for that.


class StockEnv(ABC):
    dialect: str
    num_tasks: int
    requires_group_scoring: bool = False
    is_after_040: bool = False
    replies_itself: bool = True  # Whether `reply` can answer in `dialect`. If not, replies are made of native traces.

    @abstractmethod
    def task_fields(self, idx: int) -> Record: ...

    def all_task_fields(self) -> Iterator[Record]:
        return map(self.task_fields, range(self.num_tasks))

    @abstractmethod
    def task(self, which: int | Record) -> Any:
        """The task with this index or these fields, as `run` and `reply` take it. Raises Refused."""

    @abstractmethod
    def serving(self) -> AbstractAsyncContextManager[Any]:
        """Holds what a worker's rollouts share."""

    @abstractmethod
    async def run(self, task: Any, n: int, policy: Policy) -> list[Record]:
        """An episode for each rollout, dumped to plain values. `n` is 1 unless they are scored together."""

    @abstractmethod
    async def reply(self, task: Any, n: int | None, policy: Policy, send: SendDelta) -> StockReply:
        """verifiers' own reply. `n` is None unless a group."""


_SALT = os.urandom(16)
_loans: Counter[str] = Counter()


@contextmanager
def lend_key(key: str | None) -> Iterator[str]:
    """Put a key in a variable for a while, since verifiers takes one in no other way, and give its name.

    The name is the same for the same key, because verifiers keeps an HTTP client for each config that it has seen.
    It contains API_KEY, which makes verifiers hide it from the programs that it starts.
    """
    name = "LENT_API_KEY_" + hashlib.blake2b((key or "").encode(), key=_SALT, digest_size=12).hexdigest()
    if key and not _loans[name]:
        os.environ[name] = key
    _loans[name] += 1
    try:
        yield name
    finally:
        _loans[name] -= 1
        if not _loans[name]:
            del _loans[name]
            os.environ.pop(name, None)


class Clients:
    """Keeps verifiers' model clients, whose tokenizers take seconds to load, and closes the least recently used."""

    KEPT = 16

    def __init__(self, make: Callable[[Policy, str], Any]) -> None:
        self._make = make
        self._clients: dict[str, Any] = {}
        self._users: Counter[str] = Counter()

    @asynccontextmanager
    async def use(self, policy: Policy) -> AsyncIterator[Any]:
        with lend_key(policy.spec.api_key) as variable:
            key = repr((policy.safe_client(variable), policy.spec.headers, policy.spec.tokenizer))
            client = self._clients[key] = self._clients.pop(key, None) or self._make(policy, variable)
        self._users[key] += 1
        try:
            while len(self._clients) > self.KEPT and (idle := [k for k in self._clients if not self._users[k]]):
                del self._users[idle[0]]
                await self._clients.pop(idle[0]).close()
            yield client
        finally:
            self._users[key] -= 1

    async def aclose(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].close()


def reply_02(
    records: list[Record], n: int | None, default: Callable[[Any], Any], fault: str | None = None
) -> StockReply:
    """verifiers' own traces, except that a fault in scoring fails them. `fault` is one that they do not show."""
    for record in records:
        if not record["errors"] and (cause := fault or reward_fault(record)):
            record |= {"rewards": {}, "errors": [scoring_error(cause)]}
    body = succeeded(trace=records[0]) if n is None else succeeded(traces=records)
    summaries = [summary([record], record["errors"]) for record in records]
    return StockReply(pack_stock(body, default), summaries, lambda: list(map(episode_of, records)))


def pack_stock(body: Record, default: Callable[[Any], Any]) -> bytes:
    """Pack with verifiers' own hook for arrays and the like."""
    pack = msgpack.Packer(default=default).pack
    try:
        packed = pack(body)
    except (OverflowError, TypeError, ValueError):
        packed = pack(body := readable(body))
    return pack(errors_redacted(body)) if holds_secret(packed) else packed
