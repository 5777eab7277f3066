"""The broker's workers: starts and ends them, sends them orders, and turns their reports into events."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import msgspec
import structlog

from ...pool import events as e
from ...pool.scheduler import DEADLINE_GRACE, Scheduler
from ...pool.state import Request, WorkerState
from ...protocol import link
from ...protocol.codec import pack
from ...protocol.errors import SetupError
from ...protocol.messages import EnvInfo
from ...system.tasks import BackgroundTasks
from ..cluster.terms import difference, terms_of
from ..config import Config
from ..observe.counters import Counters
from ..observe.logs import Throttle
from ..observe.totals import add_totals
from ..rundir import RunDir
from ..worker_files import DUMP_STACKS, crash_file, last_words, read_evidence
from .call_logs import CallLogs, RequestLog
from .inspector import Inspector
from .permits import PermitDesk
from .replies import ClientRequest, MemberTrace
from .router import Peer
from .supervisor import Feed, Generation, Supervisor
from .trainers import Trainers

log = structlog.get_logger()

_DUMP_SECONDS = 0.05
_SILENT_SECONDS = 2.0
_REPORT_SECONDS = 1.0  # For another machine to report a worker whose lease has run out.
_JOINED_ID = re.compile(r"[0-9a-f]{8}-w\d{1,12}")  # It names files, and must differ from the scheduler's own.


class Ending(Enum):
    """How the broker ended a worker whose exit it still awaits."""

    KILLED = auto()
    CANCELLED = auto()  # Before it had started.


@dataclass(slots=True, eq=False)
class WorkerRecord:
    """All that the broker knows of one worker, from its spawn or its joining to its exit."""

    id: str
    env: str
    info: EnvInfo  # Of the code that it must have.
    generation: Generation | None  # None if it joined, in which case no template reports its exit.
    peer: Peer | None = None  # Set from its hello until it is given up.
    remote: bool = False
    pid: int | None = None
    host: str = ""
    beat: link.Beat | None = None
    ending: Ending | None = None


class Workers:
    def __init__(
        self,
        config: Config,
        run_dir: RunDir,
        scheduler: Scheduler,
        supervisor: Supervisor,
        counters: dict[str, Counters],
        call_logs: CallLogs,
        feed: Feed,
    ) -> None:
        self.trainers = Trainers(scheduler, feed, self.send)
        self._call_logs = call_logs
        self._known_endpoints: dict[str, None] = {}  # Model endpoints that have answered. Oldest first.
        self.records: dict[str, WorkerRecord] = {}
        self.inspector = Inspector(run_dir, scheduler, self.records, self.send)
        self._config = config
        self._run_dir = run_dir
        self._scheduler = scheduler
        self._supervisor = supervisor
        self._counters = counters
        self._feed = feed
        self._by_peer: dict[Peer, WorkerRecord] = {}
        self._permits = PermitDesk(config.sandbox, self.send)
        self._spawns = BackgroundTasks()
        self._stopping = False
        self._throttle = Throttle()

    @property
    def any_own_linked(self) -> bool:
        return any(record.generation for record in self._by_peer.values())

    def is_linked(self, peer: Peer) -> bool:
        return peer in self._by_peer

    def send(self, worker: str, order: link.Order, *payload: bytes) -> None:
        if (record := self.records.get(worker)) and record.peer:
            record.peer.send((link.encode(order), *payload))

    def dispatch(self, command: e.Dispatch, now: float) -> None:
        request, info = command.request, self.records[command.worker].info
        message: ClientRequest = request.message
        waited, counters = now - request.submitted_at, self._counters[request.env]
        if request.attempts == 1:
            counters.queue_wait.observe(waited)
            counters.seconds["queue"] += waited * request.slots
        else:
            # Members are compared with each other, so all must be scored together, and by the same code.
            if info.requires_group_scoring or info.fingerprint != message.fingerprint:
                message.members.clear()
            counters.retried += message.header.n - len(message.members)
        message.fingerprint = info.fingerprint
        timeout = self._scheduler.seconds_left(request, now)
        if request.crash:  # The scheduler ends it at the deadline, so that the error names the crash.
            timeout += DEADLINE_GRACE
        order = link.Run(
            command.attempt,
            message.header,
            message.dialect.name,
            timeout=timeout,
            attempts=request.attempts + message.header.resent,
            queued=waited,
            finished=tuple(message.members),
            client=message.peer.number,
            policy=self.trainers.policies.get(message.peer),
            logs_calls=request.repeatable and self._config.max_replay_bytes > 0,
            recorded=message.recorded,
        )
        if message.calls:
            saved = {member: log for member, log in message.calls.entries.items() if member not in message.members}
            self.send(command.worker, order, message.payload, pack(saved))
        else:
            self.send(command.worker, order, message.payload)

    def abort(self, worker: str, attempt: int) -> None:
        self.send(worker, link.Abort(attempt))

    def spawn(self, worker: str, env: str, number: int) -> None:
        if not self._stopping:
            self._spawns.start(self._spawn(worker, env, number))

    def retire(self, worker: str) -> None:
        record = self.records.get(worker)
        if record and record.peer:
            self.send(worker, link.Stop())
        elif record and record.generation and self._config.launcher == "ray":
            # Cancel a worker that has not started, so that Ray does not add a node for it.
            record.ending = Ending.CANCELLED
            record.generation.template.kill(worker)

    def kill(self, worker: str, cause: str) -> None:
        record = self.records.get(worker)
        log.error("killing a worker", env=record and record.env, worker=worker, cause=cause)
        if record:
            self._counters[record.env].restarts += 1
            self.send(worker, link.Stop())  # All that we can do about one that joined.
            self._unlink(record)
            record.ending = Ending.KILLED
            if record.generation:
                record.generation.note_start(cause)
                record.generation.template.kill(worker, _DUMP_SECONDS, DUMP_STACKS)

    def silent(self, now: float) -> dict[str, e.Evidence]:
        """What each worker on this machine is executing, if it has missed its beats."""
        return {
            worker.id: read_evidence(self._run_dir.path, worker.id, None)
            for fleet in self._scheduler.fleets.values()
            for worker in fleet.workers.values()
            if worker.load and now - worker.heard_at > min(_SILENT_SECONDS, fleet.limits.stall_timeout / 2)
        }

    def stop_all(self) -> None:
        self._stopping = True
        self._spawns.cancel()
        for record in self._by_peer.values():
            self.retire(record.id)

    def on_message(self, peer: Peer, frames: list[Any], remote: bool = False) -> None:
        try:
            report = link.decode_report(frames[1].bytes)
        except (msgspec.DecodeError, IndexError, ValueError, RecursionError) as error:
            self._throttle.warning("dropped a malformed message from a worker", cause=str(error))
            return
        if type(report) is link.Inspected:  # From the worker's event loop, or from its standby thread.
            self.inspector.on_answer(report.serial, frames[-1].bytes)
            return
        if (record := self._by_peer.get(peer)) is None:
            if answer := self._answer_stranger(peer, report, remote):
                peer.send((link.encode(answer),))
            return
        match report:
            case link.Done():
                self._feed(e.Finished(record.id, report.attempt, (report, (*report.head, *frames[2:])), report.held))
            case link.MemberDone():
                self._on_member_done(record, report, frames[2].bytes)
            case link.Freed():
                self._feed(e.SlotsFreed(record.id, report.attempt, report.held))
            case link.Emit() if request := self._open_request(record, report.attempt):
                request.message.peer.send(frames[2:])
            case link.CallAnswered() if request := self._open_request(record, report.attempt):
                calls = request.message.calls = request.message.calls or RequestLog()
                self._call_logs.add(calls, report.member, frames[2].bytes, report.version)
            case link.PolicyApplied():
                self.trainers.on_applied(record.id, report.serial)
            case link.EndpointsKnown():
                self._on_endpoints_known(report)
            case link.Beat():
                self._on_beat(record, report)
            case link.Acquire():
                self._permits.acquire(record.id, report)
            case link.Release():
                self._permits.release(record.id, report.permit)

    def on_link_lost(self, peer: Peer) -> None:
        if record := self._by_peer.get(peer):
            if record.generation:
                record.generation.template.kill(record.id)
            if record.remote:  # Word of its exit may be slow to come from another machine, or never come.
                self._unlink(record)
                self._report_loss(record.id, "lost its connection")

    async def _spawn(self, worker: str, env: str, number: int) -> None:
        try:
            generation = await self._supervisor.generation(env, number)
        except SetupError as error:
            if env in self._supervisor.infos:  # Otherwise the daemon's start fails, with this same error.
                self._report_loss(worker, f"had no template: {error}")
            return
        record = self.records[worker] = WorkerRecord(worker, env, generation.info, generation)
        exited = generation.template.fork(worker, self._run_dir.new_mark())
        exited.add_done_callback(lambda _: self._on_exit(record, generation, exited.result()))

    def _on_exit(self, record: WorkerRecord, generation: Generation, cause: str) -> None:
        evidence = read_evidence(self._run_dir.path, record.id, cause)
        said = last_words(crash_file(self._run_dir.path, record.id))
        if said and record.ending is Ending.KILLED:
            log.warning("where the killed worker was", env=record.env, worker=record.id, stack=said)
        cause = f"{cause}:\n{said}" if said else cause
        self._unlink(record)
        del self.records[record.id]
        if record.ending is not Ending.CANCELLED:
            generation.note_start(cause)
        self._supervisor.close_unused()
        self._report_loss(record.id, cause, evidence)

    def _on_died(self, report: link.Died) -> None:
        if (record := self.records.get(report.worker)) and record.remote and record.peer:
            self._unlink(record)
            self._report_loss(record.id, report.cause, e.Evidence(report.executing, report.crashed))

    def _report_loss(self, worker_id: str, cause: str, evidence: e.Evidence | None = None) -> None:
        worker = self._scheduler.worker(worker_id)  # None if the scheduler has given it up already.
        if worker and (self._stopping or worker.state is WorkerState.STOPPING):
            log.info("worker stopped", env=worker.env, worker=worker_id, served=worker.served)
        elif worker:
            self._counters[worker.env].restarts += 1
            log.error("worker died", env=worker.env, worker=worker_id, slots=worker.load, cause=cause)
        self._feed(e.WorkerExited(worker_id, cause, evidence or e.Evidence()))

    def _unlink(self, record: WorkerRecord) -> None:
        if record.peer:
            del self._by_peer[record.peer]
            record.peer = None
            self._permits.release_all(record.id)
            self.trainers.on_worker_lost(record.id)
        if record.generation is None:
            del self.records[record.id]

    def _answer_stranger(self, peer: Peer, report: link.Report, remote: bool) -> link.Order | None:
        """The answer to a peer that is not a worker of ours, or not yet."""
        if isinstance(report, link.Died):
            self._on_died(report)
        if isinstance(report, link.Blocked):
            return self.inspector.open_question(report.worker)
        if not isinstance(report, link.Hello | link.Inquire):
            return link.Stop()  # It was given up for dead, or belonged to an earlier broker.
        if isinstance(report, link.Inquire) and peer.backlog:
            return None
        if report.env not in self._config.envs:
            served = ", ".join(self._config.envs)
            return link.Stop(f"the daemon serves {served}, not {report.env}. If only the name differs, write NAME=ENV.")
        info = self._supervisor.infos.get(report.env)
        if isinstance(report, link.Inquire):
            return (
                link.Terms(info.fingerprints, terms_of(self._config, report.env))
                if info and not self._stopping
                else None
            )
        record = self.records.get(report.worker) or (info and WorkerRecord(report.worker, report.env, info, None))
        if not record or record.peer or record.ending or self._stopping:
            return link.Stop()  # A hello that is too early is no fault. Its machine will ask again.
        if refusal := _reason_to_refuse(record, report, remote):
            self._throttle.warning("refused a worker", worker=report.worker, host=report.host, cause=refusal)
            return link.Stop(refusal)
        self._admit(record, peer, report, remote)
        return None

    def _admit(self, record: WorkerRecord, peer: Peer, hello: link.Hello, remote: bool) -> None:
        record.peer, record.pid, record.host, record.remote = peer, hello.pid, hello.host, remote
        self.records[record.id] = self._by_peer[peer] = record
        if remote:
            peer.probe = (link.encode(link.Probe()),)  # Or a closed connection would go unnoticed until stall_timeout.
        if self._known_endpoints:
            self.send(record.id, link.EndpointsKnown(list(self._known_endpoints)))
        log.info("worker ready", env=record.env, worker=record.id, pid=record.pid, host=record.host)
        if record.generation:
            self._feed(e.WorkerReady(record.id))
            record.generation.note_start(None)
        else:
            self._feed(e.WorkerJoined(record.id, record.env))

    def _open_request(self, record: WorkerRecord, attempt: int) -> Request | None:
        worker = self._scheduler.worker(record.id)
        request = worker.running.get(attempt) if worker else None
        return request if request and not request.ended else None

    def _on_member_done(self, record: WorkerRecord, report: link.MemberDone, data: bytes) -> None:
        if request := self._open_request(record, report.attempt):
            members = request.message.members
            members[report.member] = MemberTrace(data, report.error, report.record)
            if len(members) == request.message.header.n:
                self._feed(e.Finished(record.id, report.attempt, None, report.held))
                return
        self._feed(e.SlotsFreed(record.id, report.attempt, report.held))

    def _on_endpoints_known(self, report: link.EndpointsKnown) -> None:
        if not self._known_endpoints.keys() >= set(report.names):
            self._known_endpoints = dict.fromkeys([*self._known_endpoints, *report.names][-link.MAX_KNOWN_ENDPOINTS :])
            for record in self._by_peer.values():
                self.send(record.id, report)

    def _on_beat(self, record: WorkerRecord, beat: link.Beat) -> None:
        if beat.tainted and not (record.beat and record.beat.tainted):
            log.warning("recycling a worker", env=record.env, worker=record.id, cause=beat.tainted)
        record.beat = beat
        counters = self._counters[record.env]
        counters.input_tokens += beat.input_tokens
        counters.output_tokens += beat.output_tokens
        counters.model.update(beat.model_counts)
        counters.tool_errors += beat.tool_errors
        if beat.totals:
            add_totals(counters.totals, beat.totals)
        for phase, seconds in beat.seconds.items():
            counters.seconds[phase] += seconds
        if record.remote:
            # The lease runs out when we would give the worker up, so that its work does not go on beside the retry.
            self.send(record.id, link.RenewLease(beat.sent_at + self._config.envs[record.env].stall_timeout))
        self._feed(e.WorkerBeat(record.id, beat.lag, beat.memory, beat.tainted, _REPORT_SECONDS * record.remote))


def _reason_to_refuse(record: WorkerRecord, hello: link.Hello, remote: bool) -> str | None:
    if record.generation is None and not _JOINED_ID.fullmatch(record.id):
        return "this daemon did not start this worker"
    if not (problem := difference(record.env, hello.fingerprints, record.info.fingerprints)):
        return None
    if remote or record.generation is None:
        return f"{problem}. Give it the same files and flags."
    # It was started afresh, and so read the files again.
    return (
        f"{problem}. If you have edited the files, run `rolloutd reload`. If not, make each load give the same tasks."
    )
