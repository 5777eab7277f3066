"""A read-only view of the broker, for health checks, `status`, `top` and the metrics."""

import heapq
import itertools
import os
import time
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from importlib.metadata import version

from ...pool.fleet import Fleet
from ...pool.scheduler import Scheduler
from ...pool.state import Worker
from ...protocol import link
from ...protocol.link import OLDEST_SHOWN
from ...protocol.messages import EnvInfo, Health
from ...protocol.status import EnvStatus, OutageStatus, RunningRequest, Status, WorkerStatus
from ...protocol.trace import Phase
from ..observe.counters import Counters
from ..recording.recording import Recording
from ..rundir import RunDir
from .workers import WorkerRecord


class Monitor:
    def __init__(
        self,
        run_dir: RunDir,
        scheduler: Scheduler,
        infos: Mapping[str, EnvInfo],
        records: Mapping[str, WorkerRecord],
        counters: Mapping[str, Counters],
        recording: Recording | None,
    ) -> None:
        self._recording = recording
        self.start_failure: str | None = None
        self._run_dir = run_dir
        self._scheduler = scheduler
        self._infos = infos
        self._records = records
        self._counters = counters
        self._started_at = time.monotonic()

    def problem(self, env: str | None = None) -> str | None:
        """Why this environment, or the whole daemon, is not ready."""
        if self.start_failure:
            return f"the start failed; {self.start_failure}"
        if self._scheduler.draining:
            return "the daemon is draining"
        now = time.monotonic()
        for name in [env] if env else self._scheduler.fleets:
            if name not in self._infos:
                return f"{name} is loading"
            if problem := self._scheduler.fleets[name].problem(now):
                return problem
        return None

    def health(self, env: str | None) -> Health:
        problem = self.problem(env)
        return Health(problem is None, self._run_dir.id, problem, failed=bool(self.start_failure))

    def queue_bytes(self, env: str) -> int:
        return self._scheduler.fleets[env].placement.queue.size

    def status(self) -> Status:
        fleets = self._scheduler.fleets.values()
        scheduled = [worker for fleet in fleets for worker in fleet.workers.values()]
        workers, envs = list(map(self._worker_status, scheduled)), list(map(self._env_status, fleets))
        problem = self.problem()
        return Status(
            ready=problem is None,
            problem=problem,
            draining=self._scheduler.draining,
            queued=sum(env.queued for env in envs),
            running=sum(env.running for env in envs),
            completed=sum(env.completed for env in envs),
            failed=sum(env.failed for env in envs),
            cancelled=sum(env.cancelled for env in envs),
            sandboxes=sum(worker.sandboxes for worker in workers),
            clients=len(self._scheduler.requests),
            workers=workers,
            envs=envs,
            oldest=self._oldest(scheduled),
            pid=os.getpid(),
            boot=self._run_dir.id,
            control=self._run_dir.address("control"),
            uptime=time.monotonic() - self._started_at,
            version=self._version,
            paused_clients=len(self._scheduler.paused_since),
            recording=self._recording.writer.status() if self._recording else None,
        )

    @cached_property
    def _version(self) -> str:
        return version("rolloutd")

    def _last_beat(self, worker: Worker) -> link.Beat | None:
        return self._records[worker.id].beat if worker.id in self._records else None

    def _worker_status(self, worker: Worker) -> WorkerStatus:
        record, beat = self._records.get(worker.id), self._last_beat(worker)
        return WorkerStatus(
            id=worker.id,
            env=worker.env,
            pid=record.pid if record else None,
            host=record.host if record else "",
            state=worker.state.value,
            slots=worker.load,
            served=worker.served,
            lag=worker.lag,
            memory=beat.memory if beat else 0,
            sandboxes=beat.sandboxes if beat else 0,
        )

    def _env_status(self, fleet: Fleet) -> EnvStatus:
        counters, problem = self._counters[fleet.env], self.problem(fleet.env)
        phases: Counter[str] = Counter()
        outages: dict[str, OutageStatus] = {}
        for beat in filter(None, map(self._last_beat, fleet.workers.values())):
            phases.update(beat.phases)
            for each in beat.outages:
                total = outages.setdefault(each.endpoint, OutageStatus(each.endpoint, 0.0, 0, each.cause))
                total.seconds, total.waiting = max(total.seconds, each.seconds), total.waiting + each.waiting
        return EnvStatus(
            name=fleet.env,
            ready=problem is None,
            problem=problem,
            queued=fleet.placement.queued,
            running=fleet.placement.running,
            capacity=len(fleet.ready_workers()) * fleet.limits.slots,
            completed=counters.completed,
            failed=counters.errors.total(),
            cancelled=counters.cancelled,
            refused=counters.refusals.total(),
            retried=counters.retried,
            restarts=counters.restarts,
            errors=dict(counters.errors),
            phases=dict(phases),
            seconds=dict(counters.seconds),
            input_tokens=counters.input_tokens,
            output_tokens=counters.output_tokens,
            replayed_tokens=counters.model["replayed"],
            discarded_tokens=counters.model["discarded"],
            dropped=counters.dropped,
            model_retries=counters.model["retries"],
            outages=list(outages.values()),
            scored=counters.totals.scored,
            reward_sum=counters.totals.reward,
            truncated=counters.totals.truncated,
            tool_errors=round(counters.tool_errors),
            tool_seconds=dict(counters.totals.tool_seconds),
            reward_seconds=dict(counters.totals.reward_seconds),
        )

    def _oldest(self, workers: list[Worker]) -> list[RunningRequest]:
        firsts = ((each, w) for w in workers for each in itertools.islice(w.running.values(), OLDEST_SHOWN))
        now, oldest = time.monotonic(), []
        for request, worker in heapq.nsmallest(OLDEST_SHOWN, firsts, key=lambda pair: pair[0].submitted_at):
            beat = self._last_beat(worker)
            phases = {running.attempt: running.phase for running in beat.oldest} if beat else {}
            oldest.append(
                RunningRequest(
                    id=request.id,
                    env=request.env,
                    worker=worker.id,
                    task_idx=request.message.header.task,
                    slots=request.held,
                    age=now - request.submitted_at,
                    attempts=request.attempts,
                    phase=Phase.TEARDOWN if request.ended else phases.get(request.attempt, Phase.SETUP),
                )
            )
        return oldest
