"""Turns clients' messages into events, and answers what needs no worker."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any

from ...pool import events as e
from ...pool.scheduler import Scheduler, unread_replies
from ...pool.state import Request
from ...protocol import link
from ...protocol.errors import BadRequest, Draining, Forbidden, NotReady, Overloaded, Refused
from ...protocol.frames import (
    MAX_REQUEST_BYTES,
    SIGNATURE,
    SIGNATURE_PREFIX,
    WORK_METHODS,
    Malformed,
    parse_payload,
)
from ...protocol.inspection import Inspection, InspectRequest
from ...protocol.messages import CancelRequest, EnvInfo, Failed, SetPolicy
from ...protocol.trace import Phase, TraceError
from ...protocol.wording import describe
from ..access.keys import Role
from ..config import Config
from ..dialect import NATIVE, Dialect
from ..observe.counters import Counters
from ..observe.logs import Throttle
from .kept import KeptReplies, lasting
from .replies import ClientRequest
from .router import MESSAGE_OVERHEAD, STALLED_BYTES, Peer
from .status import Monitor
from .supervisor import Feed
from .workers import Workers

_STOCK_METHODS = {b"health", b"info", b"run", b"run_rollout", b"run_group", b"cancel"}
_MAX_HELD_BYTES = 4 * MAX_REQUEST_BYTES


@dataclass(slots=True)
class Endpoint:
    address: str
    role_of: Callable[[str], Role | None]  # From ZAP's user id.
    env: str | None = None  # For requests that name none.
    dialect: Dialect | None = None
    dialect_env: str | None = None


class Frontend:
    def __init__(
        self,
        config: Config,
        infos: Mapping[str, EnvInfo],
        scheduler: Scheduler,
        feed: Feed,
        workers: Workers,
        monitor: Monitor,
        counters: Mapping[str, Counters],
        kept: KeptReplies,
        reload: Callable[[], "asyncio.Future[None]"],
        drain: Callable[[], None],
    ) -> None:
        self.health_was_asked = False
        envs, self._reconnect_timeout = config.envs, config.reconnect_timeout
        self._kept, self._trainers = kept, workers.trainers
        self._envs, self._infos, self._requests, self._feed = envs, infos, scheduler.requests, feed
        self._workers, self._monitor, self._counters = workers, monitor, counters
        self._reload, self._drain = reload, drain
        self._throttle = Throttle()
        # While environments load, requests that need them wait here, in order.
        self._held: list[tuple[Endpoint, Peer, list[Any]]] | None = []
        self._held_bytes = 0
        self._owed: Counter[Peer] = Counter()  # Answers that will come later.
        self._env_names = {name: name for name in envs}
        for name, env in envs.items():
            for alias in (env.env, env.env.rpartition("/")[2], name.lower()):
                self._env_names.setdefault(alias, name)
        self._sole_env = next(iter(envs)) if len(envs) == 1 else None
        self._methods: dict[str, Callable[[Endpoint, ClientRequest], None]] = {
            "health": self._health,
            "info": self._info,
            "status": self._status,
            "cancel": self._cancel,
            "inspect": self._inspect,
            "abort": self._abort,
            "set_policy": self._set_policy,
            "generated": self._generated,
            "drain": self._drain_daemon,
            "reload": self._reload_daemon,
        }

    def open(self) -> None:
        """Serve the requests that were held. Call once every environment has loaded."""
        held, self._held = self._held or [], None
        self._owed.clear()
        for endpoint, peer, frames in held:
            self.on_message(endpoint, peer, frames)

    def is_busy(self, peer: Peer) -> bool:
        is_client = peer in self._requests or peer in self._owed or peer in self._trainers.policies
        return is_client or self._workers.is_linked(peer)

    def on_stalled(self, peer: Peer, stalled: bool) -> None:
        if stalled and peer in self._requests:
            self._throttle.warning("a client is not reading its replies, so its queued work waits")
        self._feed(e.ClientStalled(peer, stalled))

    def on_gone(self, peer: Peer) -> None:
        if requests := len(self._requests.get(peer, ())) or self._owed[peer]:
            self._throttle.warning("a client has gone, so its work is cancelled", requests=requests)
        if self._held and self._owed.pop(peer, 0):
            self._held = [each for each in self._held if each[1] is not peer]
            self._held_bytes = sum(_held_size(frames) for *_, frames in self._held)
        self._feed(e.ClientGone(peer))
        self._trainers.forget(peer)
        self._workers.on_link_lost(peer)

    def on_message(self, endpoint: Endpoint, peer: Peer, frames: list[Any]) -> None:
        first = frames[0].bytes
        if first == link.LINK:
            self._on_worker_message(endpoint, peer, frames)
            return
        dialect: Dialect | None = NATIVE if first.startswith(SIGNATURE_PREFIX) else endpoint.dialect
        request_id = ""
        try:
            if dialect is None:
                self._on_unsigned(endpoint, peer, frames)
                return
            header, payload = dialect.parse([frame.bytes for frame in frames])
            request_id = header.id
            if peer.user and endpoint.role_of(peer.user) is None:
                raise Forbidden("this key is no longer listed. Ask the operator for a new one.")
            if self._held is not None and header.method not in ("health", "status", "drain"):
                self._watch(peer, dialect)
                self._hold(endpoint, peer, frames)
            elif header.method in WORK_METHODS:
                self._submit(endpoint, ClientRequest(peer, dialect, header, payload))
            elif method := self._methods.get(header.method):
                if _can_answer(peer) or header.method in ("cancel", "generated", "set_policy"):
                    method(endpoint, ClientRequest(peer, dialect, header, payload))
            else:
                known = ", ".join(sorted({*WORK_METHODS, *self._methods}))
                raise BadRequest(f"unknown method {header.method!r}; this daemon has {known}")
        except Refused as refusal:
            request_id = refusal.request_id if isinstance(refusal, Malformed) else request_id
            self._throttle.warning("refused a message", request=request_id, cause=str(refusal)[:500])
            if _can_answer(peer) and (reply := (dialect or NATIVE).refusal(request_id, refusal)):
                peer.send(reply)

    def _on_worker_message(self, endpoint: Endpoint, peer: Peer, frames: list[Any]) -> None:
        if endpoint.role_of(peer.user) in (Role.WORKER, Role.OPERATOR):
            self._workers.on_message(peer, frames, remote=True)
            return
        refusal = "joining needs worker.key from `rolloutd keygen`, and a daemon that was started with --keys"
        self._throttle.warning("refused a worker", cause=refusal)
        if _can_answer(peer):
            peer.send((link.encode(link.Stop(refusal)),))

    def _on_unsigned(self, endpoint: Endpoint, peer: Peer, frames: list[Any]) -> None:
        if len(frames) != 3 or len(frames[1]) > 16 or frames[1].bytes not in _STOCK_METHODS:
            raise Malformed(f"a request opens with the frame {SIGNATURE!r}; see docs/wire.md")
        if self._held is not None:
            self._hold(endpoint, peer, frames)  # A hosted environment brings its dialect.
        else:
            # No answer: one in the wrong shape would end a stock client's receive loop for good.
            self._throttle.warning(
                "a verifiers client is calling an endpoint with no dialect. Restart with --dialect verifiers-0.2, "
                "verifiers-0.3 or verifiers-0.4, to match its release.",
                endpoint=endpoint.address,
            )

    def _hold(self, endpoint: Endpoint, peer: Peer, frames: list[Any]) -> None:
        assert self._held is not None
        size = _held_size(frames)
        if self._held_bytes + size > _MAX_HELD_BYTES:
            raise Overloaded("the daemon is still loading, and has all the requests that it can hold", 1.0)
        self._held_bytes += size
        self._held.append((endpoint, peer, frames))
        self._owed[peer] += 1

    def _env(self, endpoint: Endpoint, message: ClientRequest) -> str:
        name = message.header.env
        if name is None:
            env = endpoint.dialect_env if message.dialect is not NATIVE else endpoint.env or self._sole_env
        else:
            env = self._env_names.get(name) or self._env_names.get(name.lower())
        if env is None:
            problem = f"there is no environment {name!r}" if name else "this daemon has several environments"
            raise BadRequest(f"{problem}. Give env= one of: {', '.join(self._envs)}")
        return env

    def _submit(self, endpoint: Endpoint, message: ClientRequest) -> None:
        peer, header, dialect = message.peer, message.header, message.dialect
        env = self._env(endpoint, message)
        info = self._infos[env]
        if (requests := self._requests.get(peer)) and (earlier := requests.get(header.id)):
            if not _same_content(earlier.message, message):
                raise BadRequest(f"the id {header.id!r} is in use for a different request. Give each its own.")
            if header.resent and earlier.worker:
                self._workers.send(earlier.worker.id, link.Repeat(earlier.attempt))
            return
        if header.resent and (reply := self._kept.find(peer, header, message.payload)):
            peer.send(reply)
            return
        if header.task is not None and header.task >= info.num_tasks:
            raise BadRequest(f"task {header.task} is out of range: {env} has {info.num_tasks} tasks, counted from 0")
        if header.n != 1 and header.method in ("run_rollout", "tasks"):
            raise BadRequest(f"{header.method} takes no n. Use run_group.")
        if header.spare and header.method != "run_group":
            raise BadRequest(f"{header.method} takes no spare. Use run_group.")
        if peer.stalled and not _can_answer(peer):
            return
        if header.resent and not info.repeatable and header.method.startswith("run"):
            cause = f"the connection to the daemon was lost, and {env} does not allow a request to run twice"
            failed = Failed(TraceError(Phase.WORKER, cause, code="connection_lost"), header.resent, env)
            self._counters[env].count_error("connection_lost", header.n)
            peer.send(dialect.failure(header, message.payload, failed))
            return
        if peer.probe is None:
            self._watch(peer, dialect)
        deadline = monotonic() + (header.timeout or self._envs[env].timeout)
        size = len(message.payload) + MESSAGE_OVERHEAD
        slots, cannot_retry = header.n + header.spare, dialect is not NATIVE
        request = Request(
            peer, header.id, env, slots, deadline, header.priority, size, info.repeatable, cannot_retry, message
        )
        self._feed(e.Submitted(request))

    def _watch(self, peer: Peer, dialect: Dialect) -> None:
        """Have the router find out when this client's connection closes."""
        peer.probe = dialect.probe()
        if dialect is NATIVE and peer.route[0]:  # An id that libzmq made up starts with 0, and never comes again.
            peer.grace = self._reconnect_timeout

    def _set_policy(self, endpoint: Endpoint, message: ClientRequest) -> None:
        wanted: SetPolicy = parse_payload(message.payload, SetPolicy)
        self._watch(message.peer, message.dialect)
        self._trainers.set_policy(message.peer, wanted, lambda: _answer(message, None))

    def _health(self, endpoint: Endpoint, message: ClientRequest) -> None:
        stock = message.dialect is not NATIVE
        env = self._env(endpoint, message) if stock or message.header.env or endpoint.env else None
        self.health_was_asked = True
        health = self._monitor.health(env)
        if health.ready or not stock:  # A stock client takes any answer for yes, or gives up on it.
            _answer(message, health)

    def _info(self, endpoint: Endpoint, message: ClientRequest) -> None:
        _answer(message, self._infos[self._env(endpoint, message)])

    def _status(self, endpoint: Endpoint, message: ClientRequest) -> None:
        if message.peer.stalled:  # A status can be large.
            raise unread_replies()
        _answer(message, self._monitor.status())

    def _cancel(self, endpoint: Endpoint, message: ClientRequest) -> None:
        wanted: CancelRequest = parse_payload(message.payload, CancelRequest)
        own = self._requests.get(message.peer, {})
        candidates = own.values() if wanted.id is None else filter(None, [own.get(wanted.id)])
        by_tokens = message.peer in self._trainers.policies
        chosen = [r for r in candidates if wanted.selects(r.id, r.message.header.tags, _version(r.message, by_tokens))]
        # The queued first, or they would start in the slots of the others.
        for request in sorted(chosen, key=lambda request: (request.worker is not None, -request.submitted_at)):
            self._feed(e.CancelRequested(message.peer, request.id))
        if _can_answer(message.peer):
            _answer(message, len(chosen))

    def _inspect(self, endpoint: Endpoint, message: ClientRequest) -> None:
        if message.peer.stalled:  # An inspection can be large.
            raise unread_replies()
        wanted: InspectRequest = parse_payload(message.payload, InspectRequest)
        owner = None if endpoint.role_of(message.peer.user) is Role.OPERATOR else message.peer

        def answer(inspected: "asyncio.Future[Inspection]") -> None:
            self._owed -= Counter([message.peer])
            if not inspected.cancelled():
                _answer(message, inspected.result())

        self._workers.inspector.inspect(wanted.id, owner).add_done_callback(answer)
        self._owed[message.peer] += 1

    def _abort(self, endpoint: Endpoint, message: ClientRequest) -> None:
        _require_operator(endpoint, message, "inspect --cancel")
        wanted: InspectRequest = parse_payload(message.payload, InspectRequest)
        [request, *others], member = self._workers.inspector.find(wanted.id, None)
        if others:
            raise BadRequest(f"{len(others) + 1} clients have a request {request.id!r}, so none was cancelled")
        finished = request.message.members.keys()
        if member is not None and (member in finished or request.slots - len(finished) > 1):
            raise BadRequest(f"a cancel ends all of a request's unfinished members. To do that, give {request.id}")
        self._feed(e.OperatorCancelled(request.client, request.id))
        _answer(message, None)

    def _generated(self, endpoint: Endpoint, message: ClientRequest) -> None:
        request = self._requests.get(message.peer, {}).get(message.header.id)
        if request and request.worker:
            self._workers.send(request.worker.id, link.Answer(request.attempt), message.payload)

    def _drain_daemon(self, endpoint: Endpoint, message: ClientRequest) -> None:
        _require_operator(endpoint, message)
        _answer(message, None)
        self._drain()

    def _reload_daemon(self, endpoint: Endpoint, message: ClientRequest) -> None:
        _require_operator(endpoint, message)
        peer = message.peer
        self._owed[peer] += 1

        def answer(reloaded: "asyncio.Future[None]") -> None:
            self._owed -= Counter([peer])
            error = Draining("the daemon stopped before the reload") if reloaded.cancelled() else reloaded.exception()
            if error is None:
                _answer(message, None)
            else:
                refusal = error if isinstance(error, Refused) else NotReady(f"the reload failed: {describe(error)}")
                peer.send(NATIVE.refusal(message.header.id, refusal))

        self._reload().add_done_callback(answer)


def _answer(message: ClientRequest, value: Any) -> None:
    message.peer.send(message.dialect.answer(message.header, value))


def _version(message: ClientRequest, by_tokens: bool) -> int | None:
    """The policy version by which a request is judged stale."""
    if by_tokens:
        return message.calls.oldest_version if message.calls else None
    return message.header.policy_version


def _held_size(frames: list[Any]) -> int:
    return 8 * MESSAGE_OVERHEAD + sum(map(len, frames))


def _can_answer(peer: Peer) -> bool:
    """False for a client that keeps sending and never reads, as even refusals would pile up."""
    return not peer.stalled or len(peer.backlog) * MESSAGE_OVERHEAD < STALLED_BYTES


def _require_operator(endpoint: Endpoint, message: ClientRequest, command: str | None = None) -> None:
    if endpoint.role_of(message.peer.user) is not Role.OPERATOR:
        method = command or message.header.method
        raise Forbidden(
            f"{method} needs operator.key, or the local socket. As the daemon's user, give `rolloutd {method}` "
            "no key, and --connect with the `control` address from `rolloutd status --json`."
        )


def _same_content(a: ClientRequest, b: ClientRequest) -> bool:
    return a.payload == b.payload and lasting(a.header) == lasting(b.header)
