"""A snapshot of the broker, for `status`, `top` and the metrics."""

import heapq
import itertools
import os
import time
from collections import Counter
from functools import cache
from importlib.metadata import version

from ...pool.fleet import Fleet
from ...pool.state import Worker
from ...protocol.status import EnvStatus, RunningRequest, Status, WorkerStatus
from .broker import Broker

OLDEST_SHOWN = 20


@cache
def _version() -> str:
    return version("rolloutd")


def build_status(broker: Broker) -> Status:
    fleets = broker.scheduler.fleets.values()
    scheduled = [worker for fleet in fleets for worker in fleet.workers.values()]
    workers = [_worker_status(broker, worker) for worker in scheduled]
    envs = [_env_status(broker, fleet) for fleet in fleets]
    problem = broker.problem()
    return Status(
        ready=problem is None,
        problem=problem,
        draining=broker.scheduler.draining,
        queued=sum(env.queued for env in envs),
        running=sum(env.running for env in envs),
        completed=sum(env.completed for env in envs),
        failed=sum(env.failed for env in envs),
        cancelled=sum(env.cancelled for env in envs),
        sandboxes=sum(worker.sandboxes for worker in workers),
        clients=len(broker.scheduler.requests),
        workers=workers,
        envs=envs,
        oldest=_oldest(broker, scheduled),
        pid=os.getpid(),
        boot=broker.run_dir.id,
        control=broker.run_dir.address("control"),
        uptime=time.monotonic() - broker.started_at,
        version=_version(),
    )


def _worker_status(broker: Broker, worker: Worker) -> WorkerStatus:
    linked = broker.workers.linked.get(worker.id)
    beat = linked and linked.beat
    return WorkerStatus(
        id=worker.id,
        env=worker.env,
        pid=linked and linked.pid,
        host=linked.host if linked else "",
        state=worker.state.value,
        slots=worker.load,
        served=worker.served,
        lag=worker.lag,
        memory=beat.memory if beat else 0,
        sandboxes=beat.sandboxes if beat else 0,
    )


def _env_status(broker: Broker, fleet: Fleet) -> EnvStatus:
    counters = broker.counters[fleet.env]
    phases: Counter[str] = Counter()
    for linked in broker.workers.linked.values():
        if linked.env == fleet.env and linked.beat:
            phases.update(linked.beat.phases)
    problem = broker.problem(fleet.env)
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
    )


def _oldest(broker: Broker, workers: list[Worker]) -> list[RunningRequest]:
    firsts = (
        (request, worker) for worker in workers for request in itertools.islice(worker.running.values(), OLDEST_SHOWN)
    )
    now, oldest = time.monotonic(), []
    for request, worker in heapq.nsmallest(OLDEST_SHOWN, firsts, key=lambda pair: pair[0].submitted_at):
        beat = broker.workers.linked[worker.id].beat
        phases = {running.attempt: running.phase for running in beat.oldest} if beat else {}
        oldest.append(
            RunningRequest(
                id=request.id,
                env=request.env,
                worker=worker.id,
                task_idx=request.message.header.task,
                slots=request.slots,
                age=now - request.submitted_at,
                attempts=request.attempts,
                phase="cancelling" if request.ended else phases.get(request.attempt, "setup"),
            )
        )
    return oldest
