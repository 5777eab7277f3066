"""A worker: runs the broker's orders concurrently, and tells the broker that its event loop still turns."""

import asyncio
import contextlib
import itertools
import os
import socket
import time
import weakref
from collections import Counter

import structlog
import zmq

from ...inference.engine import Inference
from ...inference.tokens.preloading import Preloader
from ...inference.transport import Pool
from ...protocol import link
from ...protocol.codec import DecodeError, pack, unpack
from ...protocol.errors import Refused, SetupError
from ...protocol.keys import ClientKey
from ...protocol.messages import Failed, Generated, PolicyState
from ...protocol.redaction import conceal
from ...protocol.trace import Phase, Trace, TraceError
from ...protocol.trainer import TrainerState
from ...protocol.wording import format_traceback
from ...runtimes.owner import Owner
from ...system.linux import resident_bytes
from ...system.marker import start_marked
from ...system.sockets import Frames
from ...system.tasks import BackgroundTasks
from ..config import WorkerSpec
from ..dialect import dialect_named
from ..host import Host
from ..observe.logs import Throttle
from ..observe.totals import Tally
from ..recording.recording import encode_failure
from .attempt import RunningAttempt
from .collector import CollectorTuner
from .inspection import describe_attempt
from .lease import Lease
from .outages import OutageLog
from .pacing import PacedLink
from .permits import WorkerPermits
from .recording import TraceEncoder
from .standby import Standby

log = structlog.get_logger()

TEARDOWN_TIMEOUT = 60.0  # After a cancel or the deadline.


class WorkerLoop:
    def __init__(self, spec: WorkerSpec, host: Host, worker: str) -> None:
        self._spec = spec
        self._host = host
        self._id = worker
        self._attempts: dict[int, tuple[RunningAttempt, asyncio.Task[None]]] = {}
        self._trainers: weakref.WeakValueDictionary[int, TrainerState] = weakref.WeakValueDictionary()  # By client.
        self._confirmations = BackgroundTasks()
        self._outage_log = OutageLog()
        self._encoder = TraceEncoder(host.task_fields)
        self._tally = Tally()
        self._tainted: str | None = None
        self._lag = 0.0
        self._collector = CollectorTuner()
        self._lease = Lease(spec, worker) if spec.remote else None
        self._throttle = Throttle(lines=20)

    async def serve(self, preloader: Preloader) -> None:
        spec, lease = self._spec, self._lease
        self._loop = asyncio.get_running_loop()
        self._stopped: asyncio.Future[str | None] = self._loop.create_future()
        self._permits = WorkerPermits(self._send, self._stopped)
        self._pool = Pool(spec.model, self._permits.gate, lambda name: self._send(link.EndpointsKnown([name])))
        # A reconnect would lose the messages in flight, and both ends would wait for them. A new worker joins instead.
        on_closed = self._on_link_closed if lease else None
        key = ClientKey(**spec.key) if spec.key else None
        self._link = PacedLink(spec.link, key, "worker.key", self._on_order, self._stop, on_closed=on_closed)
        owner, inference = Owner(spec.daemon, self._id, spec.run_dir), Inference(spec.model, self._pool, preloader)
        async with contextlib.aclosing(inference), self._host.serving(owner, self._permits.gate, inference):
            self._send(link.Hello(self._id, spec.name, os.getpid(), socket.gethostname(), self._host.info.fingerprints))
            if lease:
                lease.start()
            self._standby = Standby(spec, self._id, self._describe)
            self._beat(self._loop.time())
            refusal = await self._stopped
            self._report_state()  # Or what was counted since the last beat would be lost.
            if tasks := [task for _, task in self._attempts.values() if task.cancel()]:
                await asyncio.wait(tasks, timeout=TEARDOWN_TIMEOUT)
        self._link.close(linger_ms=200)
        if refusal:
            raise SetupError(refusal)

    def _stop(self, refusal: str | None) -> None:
        if not self._stopped.done():
            self._stopped.set_result(refusal)

    def _send(self, report: link.Report, frames: Frames = ()) -> None:
        # After a stop the broker has given the work to another worker, and needs only the signs of life.
        if self._stopped.done() and type(report) is not link.Beat:
            return
        try:
            self._link.send((link.LINK, link.encode(report), *frames))
        except zmq.Again:  # Only a socket that does not reconnect, and whose connection has closed, refuses a message.
            self._loop.call_soon(self._on_link_closed)

    def _on_order(self, frames: list[zmq.Frame]) -> None:
        match order := link.decode_order(frames[0].bytes):
            case link.Run():
                trainer, parts = self._trainer(order.client, order.policy), [frame.bytes for frame in frames[1:]]
                attempt = RunningAttempt(order, parts, trainer, self._send, self._permits, self._account, self._encoder)
                task = start_marked(self._run(attempt), order.attempt, self._loop)
                # A task that is cancelled before its first step runs none of its code.
                task.add_done_callback(lambda _: self._end(order.attempt))
                self._attempts[order.attempt] = attempt, task
                self._collector.note_load(len(self._attempts))
            case link.Abort() if order.attempt in self._attempts:
                attempt, task = self._attempts[order.attempt]
                attempt.owed, attempt.aborted_at = 0, self._loop.time()
                task.cancel()
            case link.Answer() if order.attempt in self._attempts:
                try:
                    self._attempts[order.attempt][0].on_generated(unpack(frames[1].bytes, Generated))
                except DecodeError as error:
                    self._throttle.warning("dropped a malformed `generated` message", cause=str(error))
            case link.Repeat() if order.attempt in self._attempts:
                self._attempts[order.attempt][0].repeat_questions()
            case link.Inspect():
                self._send(link.Inspected(order.serial), (pack(self._describe(order)),))
            case link.Grant():
                self._permits.on_grant(order)
            case link.ApplyPolicy():
                self._confirmations.start(self._confirm_policy(self._trainer(order.client, order.policy), order))
            case link.EndpointsKnown():
                self._pool.learn(order.names)
            case link.RenewLease() if self._lease:
                self._lease.renew(order.until)
            case link.Stop():
                self._stop(order.refusal)

    async def _run(self, attempt: RunningAttempt) -> None:
        header, dialect = attempt.header, dialect_named(attempt.dialect)
        structlog.contextvars.bind_contextvars(request=header.id)
        try:
            await self._host.run(attempt)
        except Refused as refusal:
            self._throttle.warning("refused a request", cause=str(refusal)[:500])
            attempt.phases.clear()
            attempt.conclude(dialect.refusal(header.id, refusal) or [b""], refusal=refusal.code)
        except (Exception, asyncio.CancelledError) as error:
            if attempt.owed and not self._stopped.done():
                log.exception("a request ended in an unexpected error")
                cause = TraceError(Phase.WORKER, repr(error), code="internal", traceback=format_traceback(error))
                failed = Failed(cause, attempt.order.attempts, self._spec.name)
                records = (
                    tuple(encode_failure(conceal(failed), header, attempt.trainer.policy))
                    if attempt.is_recorded
                    else ()
                )
                attempt.conclude(
                    dialect.failure(header, attempt.payload, failed), ("internal",) * header.n, records=records
                )

    def _end(self, number: int) -> None:
        if running := self._attempts.pop(number, None):
            running[0].end()

    def _describe(self, order: link.Inspect) -> link.AttemptState:
        if running := self._attempts.get(order.attempt):
            try:
                state = describe_attempt(running[0], order.member, self._loop)
                state.phase = _summarize(running[0].phases.copy())
                return state
            except Exception:  # Looking must not harm the worker. From the standby thread, state can change midway.
                log.exception("could not inspect a request", request=running[0].header.id)
        return link.AttemptState()

    def _account(self, trace: Trace) -> None:
        self._tally.add(trace)
        if error := trace.error:
            self._throttle.warning("a rollout failed", task=trace.task_idx, phase=error.phase, cause=error.cause[:500])

    def _trainer(self, client: int, policy: PolicyState | None) -> TrainerState:
        trainer = self._trainers.get(client) or self._trainers.setdefault(client, TrainerState())
        if policy:
            trainer.update(policy)
        return trainer

    async def _confirm_policy(self, trainer: TrainerState, order: link.ApplyPolicy) -> None:
        if order.wait:
            await trainer.wait_for_calls()
        self._send(link.PolicyApplied(order.serial))

    def _on_link_closed(self) -> None:
        self._link.read_all()  # A Stop says more.
        if self._lease and self._lease.accepted:
            self._stop(f"it lost its connection to the daemon at {self._spec.link}")
        self._stop(f"it cannot reach the daemon at {self._spec.link}, or its address is not in --allow")

    def _beat(self, due: float) -> None:
        now, period = self._loop.time(), min(1.0, self._spec.env.stall_timeout / 4)
        self._loop.call_later(period, self._beat, now + period)  # First, so that one failed beat is not the last.
        self._standby.beat_at = time.monotonic()
        self._lag = (self._lag + max(0.0, now - due)) / 2
        self._collector.on_beat(len(self._attempts))
        self._report_state()

    def _report_state(self) -> None:
        now = self._loop.time()
        phases: Counter[str] = Counter()
        for number, (attempt, _) in list(self._attempts.items()):
            if (
                max(attempt.trainer.clock.now() - attempt.deadline, now - (attempt.aborted_at or now))
                > TEARDOWN_TIMEOUT
            ):
                self._tainted = f"a request was still running {TEARDOWN_TIMEOUT:g} s after its cancel or deadline"
                self._end(number)
            for phase in attempt.phases.values():
                phases[phase] += 1
        oldest = itertools.islice(self._attempts.items(), link.OLDEST_SHOWN)
        tally, self._tally = self._tally, Tally()
        outages, counts, self._pool.counts = self._pool.review_outages(), self._pool.counts, Counter()
        self._outage_log.review(outages, counts["retries"])
        beat = link.Beat(
            lag=self._lag,
            memory=resident_bytes(),
            sandboxes=self._host.sandboxes,
            tainted=self._tainted or self._host.tainted or (self._lease.leaving if self._lease else None),
            oldest=[link.Running(number, _summarize(attempt.phases)) for number, (attempt, _) in oldest],
            phases=phases,
            seconds=tally.seconds(),
            input_tokens=tally.input_tokens,
            output_tokens=tally.output_tokens,
            sent_at=time.monotonic(),
            model_counts=counts,
            outages=outages,
            tool_errors=tally.tool_errors,
            totals=tally.totals(),
        )
        self._send(beat)


def _summarize(phases: dict[int, Phase]) -> str:
    """The phase that a request's members are in, or a count for each if they differ: "3 model, 1 tool"."""
    counts = Counter(phases.values() or [Phase.TEARDOWN]).most_common()
    return counts[0][0] if len(counts) == 1 else ", ".join(f"{count} {phase}" for phase, count in counts)
