"""A worker: runs the broker's orders concurrently, and tells it that its event loop still turns."""

import asyncio
import contextlib
import itertools
import os
import socket
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from functools import partial

import msgspec
import structlog
import zmq

from ...protocol import link
from ...protocol.codec import DecodeError, pack, unpack
from ...protocol.errors import BadRequest, Refused, SetupError
from ...protocol.frames import MAX_REPLY_BYTES, reply_frames
from ...protocol.messages import Failed, Generate, Generated
from ...protocol.trace import Trace, TraceError
from ...runtimes.owner import Owner
from ...system.linux import resident_bytes
from ...system.sockets import Channel, Frames
from ..dialect import dialect_named
from ..host import Call, Host
from ..observe.logs import Throttle
from .lease import Tether
from .spec import WorkerSpec, new_dealer

log = structlog.get_logger()

ABORT_TIMEOUT = 60.0  # For sandboxes to close.
OLDEST_SHOWN = 20
_TIMED_PHASES = ("model", "tools", "sandbox", "scoring", "total")
_encode = msgspec.msgpack.Encoder().encode
_decode_order = msgspec.msgpack.Decoder(link.Order).decode


class Worker:
    def __init__(self, spec: WorkerSpec, host: Host, worker: str) -> None:
        self._spec = spec
        self._host = host
        self._id = worker
        self._calls: dict[int, tuple[Call, asyncio.Task[None]]] = {}  # By attempt.
        self._aborted_at: dict[int, float] = {}
        self._generations: dict[str, asyncio.Future[Generated]] = {}
        self._questions: dict[str, tuple[int, list[bytes]]] = {}  # For each of those, its attempt and message.
        self._permits: dict[int, asyncio.Future[None]] = {}
        self._permit_numbers = itertools.count()
        self._finished: list[tuple[float, ...]] = []  # Timings and usage since the last beat.
        self._tainted: str | None = None
        self._lag = 0.0
        self._tether: Tether | None = None
        self._throttle = Throttle(lines=20)

    async def serve(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._stopped: asyncio.Future[str | None] = self._loop.create_future()
        spec = self._spec
        self._channel = Channel(self._connect(), self._on_order)
        async with self._host.serving(Owner(spec.daemon, self._id, spec.run_dir), self._gate):
            self._report(
                link.Hello(self._id, spec.name, os.getpid(), socket.gethostname(), self._host.info.fingerprints)
            )
            if self._tether:
                self._tether.start()
            self._beat(self._loop.time())
            refusal = await self._stopped
            if tasks := [task for _, task in self._calls.values() if task.cancel()]:
                await asyncio.wait(tasks, timeout=ABORT_TIMEOUT)
        if refusal:
            raise SetupError(refusal)

    def _connect(self) -> zmq.Socket:
        dealer = new_dealer(zmq.Context(), self._spec.link, self._spec.key)
        if self._spec.remote:
            self._tether = Tether(self._spec, self._id, dealer, self._on_link_closed)
        dealer.connect(self._spec.link)
        return dealer

    def _report(self, report: link.Report, frames: Frames = ()) -> None:
        try:
            self._channel.send((link.LINK, _encode(report), *frames))
        except zmq.Again:  # Only a tethered socket, whose connection has closed, refuses a message.
            self._loop.call_soon(self._on_link_closed)

    def _on_order(self, frames: list[zmq.Frame]) -> None:
        match order := _decode_order(frames[0].bytes):
            case link.Run():
                self._start(order, frames[1].bytes)
            case link.Abort() if order.attempt in self._calls:
                self._aborted_at[order.attempt] = self._loop.time()
                self._calls[order.attempt][1].cancel()
            case link.Answer():
                self._on_generated(frames[1].bytes)
            case link.Repeat():
                for attempt, question in self._questions.values():
                    if attempt == order.attempt:
                        self._emit(attempt, question)
            case link.Grant():
                _resolve(self._permits.get(order.permit), None)
            case link.Lease() if self._tether:
                self._tether.renew(order.until)
            case link.Stop():
                _resolve(self._stopped, order.refusal)

    def _start(self, order: link.Run, payload: bytes) -> None:
        attempt, deadline = order.attempt, self._loop.time() + order.timeout
        emit = partial(self._emit, attempt)
        generate = partial(self._generate, attempt, order.header.id)
        call = Call(order.header, payload, order.dialect, deadline, order.attempts, order.queued, emit, generate)
        task = self._loop.create_task(self._run(attempt, call))
        # A task that is cancelled before its first step runs none of its code.
        task.add_done_callback(lambda _: self._finish(link.Done(attempt)))
        self._calls[attempt] = call, task

    async def _run(self, attempt: int, call: Call) -> None:
        header = call.header
        structlog.contextvars.bind_contextvars(request=header.id)
        try:
            reply = await self._host.run(call)
            if reply.frames and len(reply.frames[-1]) > MAX_REPLY_BYTES:  # It would close our link, and be lost.
                raise BadRequest(f"the reply has {len(reply.frames[-1]):,} bytes; the limit is 512 MiB. Ask for less.")
        except Refused as refusal:
            self._throttle.warning("refused a request", cause=str(refusal)[:500])
            frames = dialect_named(call.dialect).refusal(header.id, refusal)
            self._finish(link.Done(attempt, refused=True), frames or ())
        except (Exception, asyncio.CancelledError) as error:
            if attempt in self._aborted_at or self._stopped.done():
                return
            log.exception("a request ended in an unexpected error")
            cause = TraceError("worker", repr(error), code="internal", traceback=traceback.format_exc())
            failed = Failed(cause, call.attempts, self._spec.name)
            frames = dialect_named(call.dialect).failure(header, call.payload, failed)
            self._finish(link.Done(attempt, ("internal",) * header.n), frames)
        else:
            self._finish(link.Done(attempt, self._account(reply.traces)), reply.frames)

    def _finish(self, done: link.Done, frames: Frames = ()) -> None:
        self._aborted_at.pop(done.attempt, None)
        # After a stop, the broker has given the work to another worker.
        if self._calls.pop(done.attempt, None) and not self._stopped.done():
            done.head = tuple(frames[:-1])
            self._report(done, frames[-1:])

    def _account(self, traces: list[Trace]) -> tuple[str, ...]:
        errors: tuple[str, ...] = ()
        for trace in traces:
            t, usage = trace.timings, trace.usage
            self._finished.append(
                (usage.input_tokens, usage.output_tokens, t.model, t.tools, t.sandbox, t.scoring, t.total)
            )
            if error := trace.error:
                errors += (error.code,)
                self._throttle.warning(
                    "a rollout failed", task=trace.task_idx, phase=error.phase, cause=error.cause[:500]
                )
        return errors

    def _emit(self, attempt: int, frames: list[bytes]) -> None:
        self._report(link.Emit(attempt), frames)

    async def _generate(self, attempt: int, request_id: str, wanted: Generate) -> Generated:
        # Unique, so that an answer to an earlier attempt cannot be taken for this one's.
        call = os.urandom(12).hex()
        question = reply_frames(request_id, "generate", pack(msgspec.structs.replace(wanted, call=call)))
        self._questions[call] = attempt, question
        answer = self._generations[call] = self._loop.create_future()
        try:
            self._emit(attempt, question)
            return await answer
        finally:
            del self._generations[call], self._questions[call]

    def _on_generated(self, payload: bytes) -> None:
        try:
            answer: Generated = unpack(payload, Generated)
        except DecodeError as error:
            self._throttle.warning("dropped a malformed `generated` message", cause=str(error))
        else:
            _resolve(self._generations.get(answer.call), answer)

    @contextlib.asynccontextmanager
    async def _gate(self, action: str) -> AsyncIterator[None]:
        permit = next(self._permit_numbers)
        granted = self._permits[permit] = self._loop.create_future()
        try:
            self._report(link.Acquire(permit, action))
            # A worker that is stopping cleans up without asking: the broker may be gone.
            await asyncio.wait((granted, self._stopped), return_when=asyncio.FIRST_COMPLETED)
            yield
        finally:
            del self._permits[permit]
            self._report(link.Release(permit))

    def _on_link_closed(self) -> None:
        self._channel.read()  # A Stop says more.
        if self._tether and self._tether.accepted:
            _resolve(self._stopped, f"it lost its connection to the daemon at {self._spec.link}")
        _resolve(self._stopped, f"it cannot reach the daemon at {self._spec.link}, or its address is not in --allow")

    def _beat(self, due: float) -> None:
        now = self._loop.time()
        self._lag = (self._lag + max(0.0, now - due)) / 2
        for attempt in [attempt for attempt, at in self._aborted_at.items() if now - at > ABORT_TIMEOUT]:
            self._tainted = f"a cancelled request was still running after {ABORT_TIMEOUT:g} s"
            self._finish(link.Done(attempt))

        phases: Counter[str] = Counter()
        for call, _ in self._calls.values():
            phases[_phase(call)] += call.header.n
        first = itertools.islice(self._calls.items(), OLDEST_SHOWN)
        sums = defaultdict(float, enumerate(map(sum, zip(*self._finished, strict=True))))
        self._finished.clear()
        beat = link.Beat(
            lag=self._lag,
            memory=resident_bytes(),
            sandboxes=self._host.sandboxes,
            tainted=self._tainted or self._host.tainted or (self._tether.leaving if self._tether else None),
            oldest=[link.Running(attempt, _phase(call)) for attempt, (call, _) in first],
            phases=phases,
            seconds={phase: sums[index] for index, phase in enumerate(_TIMED_PHASES, 2)},
            input_tokens=int(sums[0]),
            output_tokens=int(sums[1]),
            sent_at=time.monotonic(),
        )
        self._report(beat)
        period = min(1.0, self._spec.env.stall_timeout / 4)
        self._loop.call_later(period, self._beat, now + period)


def _phase(call: Call) -> str:
    return call.job.phase if call.job else "setup"


def _resolve(future: asyncio.Future | None, value: object) -> None:
    if future is not None and not future.done():
        future.set_result(value)
