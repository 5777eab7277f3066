"""The broker's end of the link to its workers: turns their reports into events."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec
import structlog

from ...pool import events as e
from ...pool.state import WorkerState
from ...protocol import link
from ..cluster.terms import terms_of
from ..observe.logs import Throttle
from ..rundir import last_words
from .permits import Permits
from .router import Peer

if TYPE_CHECKING:
    from .broker import Broker

log = structlog.get_logger()

_encode = msgspec.msgpack.Encoder().encode
_decode_report = msgspec.msgpack.Decoder(link.Report).decode
_PROBE = (_encode(link.Abort(0)),)  # There is no attempt 0.
_JOINED_ID = re.compile(r"[0-9a-f]{8}-w\d{1,12}")  # It names files, and must differ from the scheduler's own.


@dataclass(slots=True)
class Linked:
    """A worker that has said hello."""

    id: str
    env: str
    peer: Peer
    pid: int
    host: str
    remote: bool
    joined: bool  # We did not start it, so no launcher will tell of its exit.
    beat: link.Beat | None = None


class Workers:
    def __init__(self, broker: "Broker") -> None:
        self.linked: dict[str, Linked] = {}
        self._broker = broker
        self._by_peer: dict[Peer, Linked] = {}
        self._killed: dict[str, str] = {}  # Their environments.
        self._stopping = False
        self._throttle = Throttle()
        limits = broker.config.sandbox
        self._permits = {
            "create": Permits(limits.create_concurrency, limits.create_rate, self._grant),
            "delete": Permits(limits.delete_concurrency, limits.delete_rate, self._grant),
        }

    def is_linked(self, peer: Peer) -> bool:
        return peer in self._by_peer

    def send(self, worker: str, order: link.Order, payload: bytes | None = None) -> None:
        if linked := self.linked.get(worker):
            linked.peer.send((_encode(order),) if payload is None else (_encode(order), payload))

    def on_message(self, peer: Peer, frames: list[Any], remote: bool = False) -> None:
        try:
            report = _decode_report(frames[1].bytes)
        except (msgspec.DecodeError, IndexError, ValueError, RecursionError) as error:
            self._throttle.warning("dropped a malformed message from a worker", cause=str(error))
            return
        linked = self._by_peer.get(peer)
        if linked is None:
            if type(report) is link.Hello:
                self._on_hello(peer, report, remote)
            elif type(report) is link.Inquire:
                self._on_inquiry(peer, report.env)
            else:  # It was given up for dead, or belonged to an earlier broker.
                peer.send((_encode(link.Stop()),))
            return
        match report:
            case link.Done():
                self._broker.feed(e.Finished(linked.id, report.attempt, (report, (*report.head, *frames[2:]))))
            case link.Emit():
                worker = self._broker.scheduler.worker(linked.id)
                request = worker and worker.running.get(report.attempt)
                if request and not request.ended:
                    request.message.peer.send(frames[2:])
            case link.Beat():
                self._on_beat(linked, report)
            case link.Acquire() if report.action in self._permits:
                self._permits[report.action].acquire(linked.id, report.permit)
            case link.Release():
                for permits in self._permits.values():
                    permits.release(linked.id, report.permit)

    def on_link_lost(self, peer: Peer) -> None:
        linked = self._by_peer.get(peer)
        if linked is None:
            return
        self._broker.supervisor.kill(linked.id)
        if linked.remote:  # Word of its exit may be slow to come from another machine, or never come.
            self._lose(linked.id, "lost its connection", awaited=not linked.joined)

    def on_exit(self, worker_id: str, cause: str) -> None:
        self._lose(worker_id, cause)

    def _lose(self, worker_id: str, cause: str, awaited: bool = False) -> None:
        """`awaited`: its launcher has yet to report the exit."""
        worker = self._broker.scheduler.worker(worker_id)
        said = last_words(self._broker.run_dir.path, worker_id)
        if env := self._killed.pop(worker_id, None):
            if said:
                log.warning("where the killed worker was", env=env, worker=worker_id, stack=said)
        elif worker and (self._stopping or worker.state is WorkerState.STOPPING):
            log.info("worker stopped", env=worker.env, worker=worker_id, served=worker.served)
        elif worker:
            cause = f"{cause}:\n{said}" if said else cause
            self._broker.counters[worker.env].restarts += 1
            log.error("worker died", env=worker.env, worker=worker_id, slots=worker.load, cause=cause)
        self._unlink(worker_id)
        if not awaited:
            self._broker.supervisor.on_exit(worker_id, cause)
        self._broker.feed(e.WorkerExited(worker_id, cause))

    def retire(self, worker: str) -> None:
        if worker in self.linked:
            self.send(worker, link.Stop())
        else:
            self._broker.supervisor.withdraw(worker)

    def stop_all(self) -> None:
        self._stopping = True
        for worker in self.linked:
            self.retire(worker)

    def dismiss_joined(self, env: str) -> None:
        """Drain the workers that we cannot reload. They start again, and are let in if their code matches."""
        for linked in list(self.linked.values()):
            if linked.joined and linked.env == env:
                self._broker.feed(e.WorkerBeat(linked.id, tainted="the pool's code has changed"))

    def kill(self, worker: str, cause: str) -> None:
        linked = self.linked.get(worker)
        env = linked.env if linked else self._broker.supervisor.env_of(worker)
        log.error("killing a worker", env=env, worker=worker, cause=cause)
        if env:
            self._broker.counters[env].restarts += 1
            if not (linked and linked.joined):
                self._killed[worker] = env
        self.send(worker, link.Stop())  # All that we can do about one that joined.
        self._unlink(worker)
        self._broker.supervisor.kill(worker, cause)

    def _on_inquiry(self, peer: Peer, env: str) -> None:
        if peer.backlog or self._stopping:
            return
        if refusal := self._not_served(env):
            peer.send((_encode(link.Stop(refusal)),))
        elif info := self._broker.supervisor.infos.get(env):
            peer.send((_encode(link.Terms(info.fingerprints, terms_of(self._broker.config, env))),))

    def _on_hello(self, peer: Peer, hello: link.Hello, remote: bool) -> None:
        supervisor = self._broker.supervisor
        joined = supervisor.env_of(hello.worker) is None
        early = joined and hello.env in self._broker.counters.keys() - supervisor.infos
        if hello.worker in self.linked or early or self._stopping:
            peer.send((_encode(link.Stop()),))  # Too early is no fault. Its replacement will ask again.
            return
        if refusal := self._reason_to_refuse(hello) if joined else supervisor.mismatch(hello) if remote else None:
            self._throttle.warning("refused a worker", worker=hello.worker, host=hello.host, cause=refusal)
            peer.send((_encode(link.Stop(refusal)),))
            return
        linked = Linked(hello.worker, hello.env, peer, hello.pid, hello.host, remote, joined)
        self.linked[linked.id] = self._by_peer[peer] = linked
        if remote:
            peer.probe = _PROBE  # Or a closed connection would go unnoticed until stall_timeout.
        log.info("worker ready", env=linked.env, worker=linked.id, pid=linked.pid, host=linked.host)
        self._broker.feed(e.WorkerJoined(linked.id, linked.env) if joined else e.WorkerReady(linked.id))
        supervisor.on_ready(linked.id)

    def _reason_to_refuse(self, hello: link.Hello) -> str | None:
        if not _JOINED_ID.fullmatch(hello.worker):
            return "this daemon did not start this worker"
        return self._not_served(hello.env) or self._broker.supervisor.mismatch(hello)

    def _not_served(self, env: str) -> str | None:
        served = self._broker.config.envs
        if env in served:
            return None
        return f"the daemon serves {', '.join(served)}, not {env}. If only the name differs, write NAME=ENV."

    def _on_beat(self, linked: Linked, beat: link.Beat) -> None:
        if beat.tainted and not (linked.beat and linked.beat.tainted):
            log.warning("recycling a worker", env=linked.env, worker=linked.id, cause=beat.tainted)
        linked.beat = beat
        counters = self._broker.counters[linked.env]
        counters.input_tokens += beat.input_tokens
        counters.output_tokens += beat.output_tokens
        for phase, seconds in beat.seconds.items():
            counters.seconds[phase] += seconds
        if linked.remote:
            # It runs out when we would give the worker up, so that its work does not go on beside the retry.
            self.send(linked.id, link.Lease(beat.sent_at + self._broker.config.envs[linked.env].stall_timeout))
        self._broker.feed(e.WorkerBeat(linked.id, beat.lag, beat.memory, beat.tainted))

    def _grant(self, worker: str, permit: int) -> None:
        self.send(worker, link.Grant(permit))

    def _unlink(self, worker: str) -> None:
        if linked := self.linked.pop(worker, None):
            del self._by_peer[linked.peer]
        for permits in self._permits.values():
            permits.release_all(worker)
