"""Feeds events to the scheduler, and carries out its commands."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from ...pool import events as e
from ...pool.scheduler import Scheduler
from ...pool.state import Request
from ...protocol import link
from ...protocol.frames import Header
from ...protocol.messages import Failed
from ...protocol.trace import TraceError
from ..config import Config
from ..dialect import Dialect
from ..observe.counters import Counters
from ..observe.logs import Throttle
from ..rundir import RunDir
from .router import Peer
from .supervisor import Supervisor
from .workers import Workers

_encode = msgspec.msgpack.Encoder().encode


class Message(Struct, gc=False):
    """What a scheduled request carries for us."""

    peer: Peer
    dialect: Dialect
    header: Header
    payload: bytes


class Broker:
    def __init__(self, config: Config, run_dir: RunDir) -> None:
        self.config = config
        self.run_dir = run_dir
        self.started_at = time.monotonic()
        self.scheduler = Scheduler({name: env.limits() for name, env in config.envs.items()})
        self.counters = {name: Counters() for name in config.envs}
        self.workers = Workers(self)
        self.supervisor = Supervisor(self)
        self.drained = asyncio.Event()
        self._throttle = Throttle()
        self._executors: dict[type, Callable[[Any, float], None]] = {
            e.Dispatch: self._dispatch,
            e.Deliver: self._deliver,
            e.Fail: self._fail,
            e.Refuse: self._refuse,
            e.ConfirmCancel: self._confirm_cancel,
            e.Abort: lambda c, _: self.workers.send(c.worker, link.Abort(c.attempt)),
            e.Retire: lambda c, _: self.workers.retire(c.worker),
            e.Spawn: lambda c, _: self.supervisor.spawn(c.worker, c.env, c.generation),
            e.Kill: lambda c, _: self.workers.kill(c.worker, c.cause),
            e.Sweep: lambda c, _: run_dir.sweep_worker(c.worker),
            e.Exit: lambda *_: self.drained.set(),
        }

    def feed(self, event: e.Event) -> None:
        now = time.monotonic()
        for command in self.scheduler.handle(event, now):
            self._executors[type(command)](command, now)

    def problem(self, env: str | None = None) -> str | None:
        """Why this environment, or the whole daemon, is not ready."""
        if self.scheduler.draining:
            return "the daemon is draining"
        now = time.monotonic()
        for name in [env] if env else self.config.envs:
            if name not in self.supervisor.infos:
                return f"{name} is loading"
            if problem := self.scheduler.fleets[name].problem(now):
                return problem
        return None

    def _dispatch(self, command: e.Dispatch, now: float) -> None:
        request = command.request
        message: Message = request.message
        waited = now - request.submitted_at
        counters = self.counters[request.env]
        if request.attempts > 1:
            counters.retried += request.slots
        else:
            counters.queue_wait.observe(waited)
            counters.seconds["queue"] += waited * request.slots
        attempts = request.attempts + message.header.resent
        order = link.Run(
            command.attempt, message.header, message.dialect.name, request.deadline - now, attempts, waited
        )
        self.workers.linked[command.worker].peer.send((_encode(order), message.payload))

    def _deliver(self, command: e.Deliver, now: float) -> None:
        request = command.request
        done, frames = command.reply
        if not frames:
            self._fail(e.Fail(request, TraceError("worker", "the worker gave no reply", True, "internal")), now)
            return
        request.message.peer.send(frames)
        counters = self.counters[request.env]
        if done.refused:
            counters.refusals["bad_request"] += request.slots
        elif request.message.header.method != "tasks":
            counters.completed += request.slots - len(done.errors)
            counters.duration.observe(now - request.submitted_at)
            for code in done.errors:
                counters.count_error(code)

    def _fail(self, command: e.Fail, _: float) -> None:
        request, error = command.request, command.error
        message: Message = request.message
        self.counters[request.env].count_error(error.code, request.slots)
        self._log("a request failed", request, error.cause)
        failed = Failed(error, request.attempts + message.header.resent, request.env)
        message.peer.send(message.dialect.failure(message.header, message.payload, failed))

    def _refuse(self, command: e.Refuse, _: float) -> None:
        request, error = command.request, command.error
        message: Message = request.message
        self.counters[request.env].refusals[error.code] += request.slots
        self._log(f"refused a request: {error.code}", request, str(error))
        if frames := message.dialect.refusal(request.id, error):
            message.peer.send(frames)

    def _confirm_cancel(self, command: e.ConfirmCancel, _: float) -> None:
        message: Message = command.request.message
        self.counters[command.request.env].cancelled += command.request.slots
        message.peer.send(message.dialect.cancelled(message.header))

    def _log(self, event: str, request: Request, cause: str) -> None:
        self._throttle.warning(
            event, request=request.id, env=request.env, task=request.message.header.task, cause=cause
        )
