"""The broker's end of the link to its workers: turns their reports into events."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec
import structlog

from ..pool import events as e
from ..pool.state import WorkerState
from ..protocol import link
from .logs import Throttle
from .permits import Permits
from .router import Peer
from .rundir import crash_file

if TYPE_CHECKING:
    from .broker import Broker

log = structlog.get_logger()

_encode = msgspec.msgpack.Encoder().encode
_decode_report = msgspec.msgpack.Decoder(link.Report).decode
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
            else:  # It was given up for dead, or belonged to an earlier broker.
                peer.send((_encode(link.Stop()),))
            return
        match report:
            case link.Done():
                self._broker.feed(e.Finished(linked.id, report.attempt, (report, frames[2:])))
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
        if linked and linked.joined:
            self.on_exit(linked.id, "lost its connection")
        elif linked:
            self._broker.supervisor.kill(linked.id)

    def on_exit(self, worker_id: str, cause: str) -> None:
        worker = self._broker.scheduler.worker(worker_id)
        last_words = self._last_words(worker_id)
        if env := self._killed.pop(worker_id, None):
            if last_words:
                log.warning("where the killed worker was", env=env, worker=worker_id, stack=last_words)
        elif worker and (self._stopping or worker.state is WorkerState.STOPPING):
            log.info("worker stopped", env=worker.env, worker=worker_id, served=worker.served)
        elif worker:
            cause = f"{cause}:\n{last_words}" if last_words else cause
            self._broker.counters[worker.env].restarts += 1
            log.error("worker died", env=worker.env, worker=worker_id, slots=worker.load, cause=cause)
        self._unlink(worker_id)
        self._broker.supervisor.on_exit(worker_id, cause)
        self._broker.feed(e.WorkerExited(worker_id, cause))

    def retire(self, worker: str) -> None:
        self.send(worker, link.Stop())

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

    def _on_hello(self, peer: Peer, hello: link.Hello, remote: bool) -> None:
        supervisor = self._broker.supervisor
        joined = supervisor.env_of(hello.worker) is None
        if hello.worker in self.linked or (joined and hello.env in self._broker.counters.keys() - supervisor.infos):
            peer.send((_encode(link.Stop()),))  # Too early is no fault. Its replacement will ask again.
            return
        if refusal := self._reason_to_refuse(hello) if joined else supervisor.mismatch(hello) if remote else None:
            self._throttle.warning("refused a worker", worker=hello.worker, host=hello.host, cause=refusal)
            peer.send((_encode(link.Stop(refusal)),))
            return
        linked = Linked(hello.worker, hello.env, peer, hello.pid, hello.host, remote, joined)
        self.linked[linked.id] = self._by_peer[peer] = linked
        log.info("worker ready", env=linked.env, worker=linked.id, pid=linked.pid)
        self._broker.feed(e.WorkerJoined(linked.id, linked.env) if joined else e.WorkerReady(linked.id))
        supervisor.on_ready(linked.id)

    def _reason_to_refuse(self, hello: link.Hello) -> str | None:
        if not _JOINED_ID.fullmatch(hello.worker):
            return "this daemon did not start this worker"
        if hello.env not in self._broker.counters:
            return f"the daemon serves {', '.join(self._broker.counters)}, not {hello.env}"
        return self._broker.supervisor.mismatch(hello)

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
            self.send(linked.id, link.Lease(self._broker.config.envs[linked.env].stall_timeout))
        self._broker.feed(e.WorkerBeat(linked.id, beat.lag, beat.memory, beat.tainted))

    def _grant(self, worker: str, permit: int) -> None:
        self.send(worker, link.Grant(permit))

    def _unlink(self, worker: str) -> None:
        if linked := self.linked.pop(worker, None):
            del self._by_peer[linked.peer]
        for permits in self._permits.values():
            permits.release_all(worker)

    def _last_words(self, worker: str) -> str:
        try:
            text = crash_file(self._broker.run_dir.path, worker).read_text(errors="replace")
        except OSError:
            return ""
        return text.partition("\nExtension modules:")[0].strip()[:8000]
