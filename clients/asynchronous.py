"""The client for trainers that use asyncio."""

import asyncio
import operator
import os
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self, SupportsIndex, Unpack

import msgspec

from ..protocol.addresses import normal_address
from ..protocol.codec import DecodeError, EncodeError, pack, unpack
from ..protocol.errors import BadRequest, Cancelled, NotReady, SetupError, Unreachable
from ..protocol.frames import DEFAULT_ADDRESS, DEFAULT_TIMEOUT, Header
from ..protocol.inspection import Inspection, InspectRequest
from ..protocol.job import failed_traces
from ..protocol.keys import ClientKey, parse_client_key
from ..protocol.messages import (
    CancelRequest,
    EnvInfo,
    Failed,
    Health,
    PolicyState,
    RunRequest,
    SetPolicy,
    TasksRequest,
)
from ..protocol.status import Status
from ..protocol.trace import Phase, Trace, TraceError
from .batches.batch import Batch
from .batches.feed import feed_batches
from .batches.order import read_mix
from .batches.settings import BatchOptions, BatchSettings
from .connection import Connection
from .generation import Batcher
from .model import Model
from .options import RunOptions, TaskRef, check_arguments, header_of, index_or_fields, read_budgets, read_tags
from .streaming import Cancels, stream_groups

_Traces = list[Trace]


class BatchesOptions(BatchOptions, RunOptions, total=False):
    pass


Mix = Mapping[str, float] | Sequence[str] | str | None  # Weights, or names with equal weights.


class AsyncClient:
    """Thousands of requests at once on one socket. It reconnects, and resends what a lost daemon had."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        key: str | os.PathLike[str] | None = None,
        retry_overloaded: bool = True,
    ) -> None:
        try:
            self.address = normal_address(address)
        except ValueError as error:
            raise SetupError(str(error)) from None
        if "*" in self.address:
            raise SetupError(f"{address} is an address to bind. To connect, name the machine, such as 127.0.0.1.")
        self._key = read_key(key) if key and self.address.startswith("tcp://") else None
        self._retry_overloaded = retry_overloaded
        self._open: tuple[Connection, Batcher] | None = None
        self._closed = False
        self._streams: weakref.WeakSet[Cancels] = weakref.WeakSet()

    async def __aenter__(self) -> Self:
        self._closed = False
        self._connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancels what is outstanding."""
        self._closed = True
        self._disconnect()

    async def health(self, env: str | None = None, *, timeout: float = 10) -> Health:
        return await self._ask("health", Health, timeout, env)

    async def wait_ready(self, timeout: float = 60, env: str | None = None) -> None:
        """Raises NotReady with the daemon's reason, or Unreachable if there was no daemon."""
        loop = asyncio.get_running_loop()
        deadline, health, pause = loop.time() + timeout, None, 0.005
        try:
            while not (health := await self.health(env, timeout=max(0.2, deadline - loop.time()))).ready:
                if health.failed:
                    raise NotReady(f"the daemon at {self.address} will not be ready: {health.problem}")
                if loop.time() >= deadline:
                    break
                await asyncio.sleep(pause := min(0.1, 2 * pause))
            else:
                return
        except Unreachable:
            if health is None or not self._connect()[0].connected:
                advice = (
                    "It exited while starting; its log may say why." if health else "Is `rolloutd serve` running there?"
                )
                raise Unreachable(f"no answer from the daemon at {self.address} in {timeout:g} s. {advice}") from None
        raise NotReady(f"the daemon at {self.address} was not ready after {timeout:g} s: {health.problem}")

    async def info(self, env: str | None = None, *, timeout: float = 60) -> EnvInfo:
        return await self._ask("info", EnvInfo, timeout, env)

    async def status(self, *, timeout: float = 10) -> Status:
        return await self._ask("status", Status, timeout)

    async def inspect(self, id: str, *, timeout: float = 30) -> Inspection:
        """What one of this client's requests is doing, or one member of it. `status().oldest` has ids."""
        return await self._ask("inspect", Inspection, timeout, payload=pack(InspectRequest(id)))

    async def tasks(
        self, start: int = 0, count: int = 1000, env: str | None = None, *, timeout: float = 600
    ) -> list[dict[str, Any]]:
        """The fields of up to 10,000 tasks."""
        connection, _ = self._connect()
        header = Header(connection.new_id(), "tasks", env, timeout=timeout, priority=1000)
        kind, reply = await connection.request(header, pack(TasksRequest(start, count)), timeout)
        if kind == "failed":
            raise NotReady(unpack(reply, Failed).error.cause)
        return unpack(reply)

    async def run_rollout(self, task: TaskRef, *, model: Model, **options: Unpack[RunOptions]) -> Trace:
        """A rollout that ran and failed is a trace with `error`. A request that did not run raises."""
        return (await self._run("run_rollout", task, 1, model, options))[0]

    async def run_group(self, task: TaskRef, n: int, *, model: Model, **options: Unpack[RunOptions]) -> list[Trace]:
        """`n` attempts at one task, run by one worker and scored together."""
        return await self._run("run_group", task, n, model, options)

    async def score(
        self, traces: Sequence[Trace], *, model: Model, grouped: bool = False, **options: Unpack[RunOptions]
    ) -> list[Trace]:
        """Apply today's rewards to saved traces of one task. Only a judge calls `model`."""
        if not traces:
            return []
        task = (traces[0].task or {}) if traces[0].task_idx is None else traces[0].task_idx
        return await self._run("score", task, len(traces), model, options, list(traces), grouped)

    def stream(
        self,
        tasks: Iterable[TaskRef] | AsyncIterable[TaskRef],
        n: int = 8,
        *,
        model: Model,
        max_slots: int = 512,
        **options: Unpack[RunOptions],
    ) -> AsyncGenerator[list[Trace], None]:
        """Groups as they finish, with up to `max_slots` rollouts in flight. Leaving the loop cancels the rest."""
        if "tags" in options:
            options["tags"] = read_tags(options["tags"])
        run = partial(self.run_group, n=n, model=model, **options)
        self._streams.add(cancels := Cancels())
        limit = max(1, max_slots // max(1, n + options.get("spare", 0)))
        return stream_groups(tasks, run, limit, lambda: self._closed, cancels)

    def batches(
        self, mix: Mix = None, groups: int = 64, n: int = 8, *, model: Model, **options: Unpack[BatchesOptions]
    ) -> AsyncGenerator[Batch, None]:
        """Training batches of `groups` groups, from a weighted mix of environments. See docs/training.md.

        Groups run ahead while the trainer steps. Leaving the loop cancels them.
        """
        given: dict[str, Any] = dict(options)
        settings = BatchSettings(
            groups, n, **{key: given.pop(key) for key in BatchOptions.__optional_keys__ & given.keys()}
        )
        weights = read_mix(given.pop("env", None) if mix is None else mix)
        if "env" in given:
            raise BadRequest("give either a mix or env, not both")
        check_arguments("batches", model, given, BatchesOptions)
        return feed_batches(_BatchRequests(self, settings.n, model, given), weights, settings)

    async def cancel(self, *, tag: str | None = None, older_than: int | None = None) -> int:
        """End this client's requests with that tag, or an earlier policy version. Their callers get Cancelled.

        After `resume`, a request's version is that of its oldest sampled token, so one that has none yet is kept.
        """
        if tag is None and older_than is None:
            raise BadRequest("say what to cancel: give tag, older_than or both")
        if not (isinstance(tag, str | None) and isinstance(older_than, SupportsIndex | None)):
            raise BadRequest("cancel takes one string as tag, and a whole number as older_than")
        connection, _ = self._connect()
        wanted = CancelRequest(tag=tag, older_than=older_than)
        for cancels in self._streams:
            cancels.add(wanted)
        if connection.policy and older_than is not None:  # Only the daemon knows what has been sampled.
            return await self._ask("cancel", int, 60, payload=pack(wanted))
        connection.notify(Header(connection.new_id(), "cancel"), pack(wanted))
        return connection.cancel_locally(wanted)

    async def pause(self, *, wait: bool = False, timeout: float = 600) -> None:
        """Let this client's rollouts start no model call until `resume`. Tools go on, and deadlines stand still.

        It returns when every worker has obeyed, and with `wait` when the calls in flight have ended too.
        """
        connection, batcher = self._connect()
        policy, ends = connection.policy, connection.loop.time() + timeout
        try:
            await self._set_policy(SetPolicy(True, policy and policy.policy_version, wait), timeout)
            if not wait or await batcher.wait_for_calls(ends - connection.loop.time()):
                return
        except Unreachable:
            if not (wait and connection.connected):
                raise
        fix = "The client is paused all the same. Abort the engine's calls, or raise timeout."
        raise Unreachable(f"model calls were still in flight after {timeout:g} s. {fix}")

    async def resume(self, policy_version: SupportsIndex | None = None, *, timeout: float = 600) -> None:
        """End a pause, if there is one. Calls that begin from now on are labelled with `policy_version`."""
        if policy_version is None:
            policy = self._connect()[0].policy
            version = policy and policy.policy_version
        elif (
            not isinstance(policy_version, SupportsIndex)
            or not 0 <= (version := operator.index(policy_version)) < 2**63
        ):
            raise BadRequest(f"policy_version is {policy_version!r}; it must be a whole number, 0 or more")
        await self._set_policy(SetPolicy(False, version), timeout)

    async def _set_policy(self, wanted: SetPolicy, timeout: float) -> None:
        connection, _ = self._connect()
        before = connection.policy
        connection.set_policy(PolicyState(wanted.paused, wanted.policy_version))
        try:
            await self._ask("set_policy", Any, timeout, payload=pack(wanted))
        except BadRequest as error:
            connection.set_policy(before)
            if "unknown method" not in str(error):
                raise
            raise BadRequest(
                f"the daemon at {self.address} cannot pause or resume. Upgrade it to rolloutd 0.2."
            ) from None

    async def _operate(self, method: str, timeout: float, payload: bytes = b"") -> None:
        await self._ask(method, Any, timeout, payload=payload)

    async def _ask(self, method: str, kind: Any, timeout: float, env: str | None = None, payload: bytes = b"") -> Any:
        connection, _ = self._connect()
        _, reply = await connection.request(Header(connection.new_id(), method, env), payload, timeout)
        return unpack(reply, kind)

    async def _run(
        self,
        method: str,
        task: TaskRef,
        n: int,
        model: Model,
        options: RunOptions,
        traces: list[Trace] | None = None,
        grouped: bool = False,
    ) -> list[Trace]:
        check_arguments(method, model, options, RunOptions)
        connection, batcher = self._connect()
        index, fields = index_or_fields(task)
        header = header_of(connection.new_id(), method, index, n, grouped, options)
        try:
            request = RunRequest(
                model._spec, dict(options.get("sampling") or {}), fields, read_budgets(options), traces or []
            )
            payload = pack(request)
        except EncodeError as error:
            raise BadRequest(f"the request cannot be encoded: {error}") from None
        on_generate = partial(batcher.add, model.generate) if model.generate else None
        kind, reply = await connection.request(header, payload, header.timeout or DEFAULT_TIMEOUT, on_generate)
        if kind == "failed":
            return failed_traces(unpack(reply, Failed), header, unpack(payload, RunRequest))
        try:
            return unpack(reply, _Traces)
        except DecodeError:
            return [_trace_or_failure(each, header, payload) for each in unpack(reply, list[msgspec.Raw])]

    def _connect(self) -> tuple[Connection, Batcher]:
        if self._closed:
            raise Cancelled("the client was closed")
        policy = None
        if self._open and self._open[0].loop is not asyncio.get_running_loop():
            if self._open[0].loop.is_running():
                raise RuntimeError("an AsyncClient belongs to one event loop at a time. From threads, use Client.")
            policy = self._open[0].policy
            self._disconnect()  # As after each of several calls to asyncio.run.
        if self._open is None:
            connection = Connection(self.address, self._key, self._retry_overloaded)
            connection.set_policy(policy)
            self._open = connection, Batcher(connection)
        return self._open

    def _disconnect(self) -> None:
        if self._open:
            (connection, batcher), self._open = self._open, None
            batcher.close()
            connection.close()


class _BatchRequests:
    """A client and the options of one `batches` call, as its feed uses them."""

    def __init__(self, client: AsyncClient, n: int, model: Model, options: dict[str, Any]) -> None:
        self._client, self._n, self._model, self._options = client, n, model, options
        self._tags = read_tags(options.pop("tags", ()))
        self.cancels = Cancels()
        client._streams.add(self.cancels)
        self.wants_tokens = model._spec.tokens
        self.slots_per_group = n + header_of("", "run_group", None, n, True, RunOptions(**options)).spare

    async def info(self, env: str | None) -> EnvInfo:
        await self._client.wait_ready(env=env)
        return await self._client.info(env)

    async def run(self, env: str, task: Any, tag: str) -> list[Trace]:
        options = {"model": self._model, "env": env, "tags": (*self._tags, tag), **self._options}
        return await self._client.run_group(task, self._n, **options)

    async def cancel(self, tag: str, older_than: int) -> None:
        with suppress(Unreachable):  # A group that escapes is dropped when it ends.
            await self._client.cancel(tag=tag, older_than=older_than)

    def version(self) -> int | None:
        policy, given = self._client._connect()[0].policy, self._options.get("policy_version")
        if policy and policy.policy_version is not None:
            return policy.policy_version
        version: Any = given() if callable(given) else given
        return None if version is None else operator.index(version)

    def state(self) -> str | None:
        if self._client._closed:
            return "closed"
        connection, _ = self._client._connect()
        if not connection.connected:
            return "disconnected"
        return "paused" if connection.policy and connection.policy.paused else None


def read_key(path: str | os.PathLike[str]) -> ClientKey:
    file = os.path.join(path, "client.key") if os.path.isdir(path) else path
    try:
        with open(file, "rb") as opened:
            return parse_client_key(opened.read(2**16), file)
    except OSError as error:
        raise SetupError(f"cannot read the key {file}: {error.strerror}. `rolloutd keygen` makes keys.") from None


class _Origin(msgspec.Struct):
    id: str
    env: str
    attempts: int


def _trace_or_failure(packed: msgspec.Raw, header: Header, payload: bytes) -> Trace:
    """A worker does not check types as it encodes, so an environment can send, say, a number as a key of `info`."""
    try:
        return unpack(bytes(packed), Trace)
    except DecodeError as fault:
        error = TraceError(Phase.ENCODING, f"the trace holds a value of the wrong type: {fault}", code="unencodable")
    origin: _Origin = unpack(bytes(packed), _Origin)
    [trace] = failed_traces(
        Failed(error, origin.attempts, origin.env),
        msgspec.structs.replace(header, n=1),
        msgspec.structs.replace(unpack(payload, RunRequest), traces=[]),
    )
    trace.id = origin.id
    return trace
