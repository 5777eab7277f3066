"""Builds the broker's parts, feeds their events to the scheduler, and hands each command to the part that runs it."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import structlog

from ...pool import events as e
from ...pool.scheduler import Scheduler
from ..config import Config
from ..observe.counters import Counters
from ..recording.recording import Recording
from ..rundir import RunDir
from .call_logs import CallLogs
from .kept import KeptReplies
from .replies import Replies
from .status import Monitor
from .supervisor import Launch, Supervisor
from .workers import Workers

log = structlog.get_logger()


class Broker:
    def __init__(self, config: Config, run_dir: RunDir, launch: Launch, recording: Recording | None = None) -> None:
        self.scheduler = scheduler = Scheduler({name: env.limits() for name, env in config.envs.items()})
        self.counters = {name: Counters() for name in config.envs}
        self.supervisor = Supervisor(config, run_dir, launch, scheduler.fleets, self.feed)
        self.kept, call_logs = KeptReplies(), CallLogs(config.max_replay_bytes)
        self.workers = workers = Workers(
            config, run_dir, scheduler, self.supervisor, self.counters, call_logs, self.feed
        )
        self.monitor = Monitor(run_dir, scheduler, self.supervisor.infos, workers.records, self.counters, recording)
        self.drained = asyncio.Event()
        self._replies = replies = Replies(self.counters, call_logs, self.kept, recording)
        self._executors: dict[type, Callable[[Any, float], None]] = {
            e.Deliver: replies.deliver,
            e.Fail: replies.fail,
            e.Refuse: replies.refuse,
            e.ConfirmCancel: replies.confirm_cancel,
            e.Dispatch: workers.dispatch,
            e.AbortAttempt: lambda c, _: workers.abort(c.worker, c.attempt),
            e.Retire: lambda c, _: workers.retire(c.worker),
            e.Spawn: lambda c, _: workers.spawn(c.worker, c.env, c.generation),
            e.Kill: lambda c, _: workers.kill(c.worker, c.cause),
            e.Sweep: lambda c, _: run_dir.sweep_worker(c.worker),
            e.Exit: lambda *_: self.drained.set(),
        }

    def feed(self, event: e.Event) -> None:
        now = time.monotonic()
        if type(event) is e.Submitted:
            self._replies.expect(event.request)
        for command in self.scheduler.handle(event, now):
            try:
                self._executors[type(command)](command, now)
            except Exception:  # The scheduler counts on the other commands, which concern other requests.
                log.exception("a command of the scheduler failed", command=type(command).__name__)
