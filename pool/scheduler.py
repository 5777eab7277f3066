"""The state machine for all requests and workers: events in, commands out, with no socket, clock or process."""

import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from ..protocol.errors import Draining, NotReady, Overloaded, Refused
from ..protocol.trace import Phase, TraceError
from . import events as e
from .events import Event, PoolCommand
from .fleet import Fleet
from .scaling import GIVE_UP_AFTER, STABLE_SECONDS
from .state import Limits, Request, Worker, WorkerState

# Seconds past a deadline for the worker to end the rollout itself, because its trace says where the time went.
# A group reward gets 1 s of this, and clients wait for 3 s.
DEADLINE_GRACE = 2.0
STOP_TIMEOUT = 60.0


class _ByDeadline:
    """Requests by the tenth of a second in which they expire. Remove a request before its deadline changes."""

    def __init__(self) -> None:
        self._requests: dict[int, dict[Request, None]] = {}

    def add(self, request: Request) -> None:
        self._requests.setdefault(int(request.deadline * 10), {})[request] = None

    def remove(self, request: Request) -> None:
        tenth = int(request.deadline * 10)
        peers = self._requests[tenth]
        del peers[request]
        if not peers:
            del self._requests[tenth]

    def expired(self, now: float) -> list[Request]:
        current = int(now * 10)
        return [request for tenth, peers in self._requests.items() if tenth < current for request in peers]


class Scheduler:
    def __init__(self, limits: Mapping[str, Limits]) -> None:
        attempts, worker_numbers = itertools.count(1), itertools.count(1)
        self.fleets = {
            env: Fleet(env, each, attempts, worker_numbers, self.seconds_left) for env, each in limits.items()
        }
        self.requests: dict[Hashable, dict[str, Request]] = {}  # Accepted and not ended, by client and id.
        self._deadlines = _ByDeadline()
        self._stalled: set[Hashable] = set()
        self.paused_since: dict[Hashable, float] = {}  # A paused client's deadlines count from this time.
        self._drain_ends: float | None = None
        self._exited = False
        self._handlers: dict[type, Callable[[Any, float, list[PoolCommand]], None]] = {
            e.Submitted: self._on_submitted,
            e.Finished: self._on_finished,
            e.SlotsFreed: self._on_slots_freed,
            e.CancelRequested: self._on_cancel_requested,
            e.OperatorCancelled: self._on_operator_cancelled,
            e.ClientGone: self._on_client_gone,
            e.ClientStalled: self._on_client_stalled,
            e.ClientPaused: self._on_client_paused,
            e.WorkerReady: self._on_worker_ready,
            e.WorkerJoined: self._on_worker_joined,
            e.WorkerBeat: self._on_worker_beat,
            e.RecycleWorker: self._on_recycle_worker,
            e.TemplateLost: self._on_template_lost,
            e.WorkerExited: self._on_worker_exited,
            e.Reload: self._on_reload,
            e.Drain: self._on_drain,
            e.Tick: self._on_tick,
        }

    @property
    def draining(self) -> bool:
        return self._drain_ends is not None

    def worker(self, worker_id: str) -> Worker | None:
        for fleet in self.fleets.values():
            if worker := fleet.workers.get(worker_id):
                return worker
        return None

    def seconds_left(self, request: Request, now: float) -> float:
        """The time to a request's deadline, which stands still while its client is paused."""
        return request.deadline - self.paused_since.get(request.client, now)

    def handle(self, event: Event, now: float) -> list[PoolCommand]:
        out: list[PoolCommand] = []
        self._handlers[type(event)](event, now, out)
        if self._drain_ends is not None and not self.requests and not self._exited:
            self._exited = True
            out.append(e.Exit())
        return out

    def _on_submitted(self, event: e.Submitted, now: float, out: list[PoolCommand]) -> None:
        request = event.request
        fleet = self.fleets[request.env]
        placement = fleet.placement
        request.submitted_at = now
        if self.paused_since:
            request.deadline -= now - self.paused_since.get(request.client, now)
        refusal = self._refusal(request, fleet, now)
        grows = placement.running + placement.queued + request.slots >= fleet.target.grows_at
        must_queue = grows or request.client in self._stalled
        if refusal is None and (must_queue or not placement.start_at_once(request, out)):
            refusal = self._make_room(request, fleet, out)
            if refusal is None:
                placement.queue.push(request, now)
                if grows:  # Before placing, so that the request can wait for the worker that it adds.
                    fleet.reconcile(now, out)
                placement.place(now, out)
        if refusal is not None:
            request.ended = True
            out.append(e.Refuse(request, refusal))
            return
        self.requests.setdefault(request.client, {})[request.id] = request
        if request.client not in self.paused_since:
            self._deadlines.add(request)

    def _refusal(self, request: Request, fleet: Fleet, now: float) -> Refused | None:
        if self._drain_ends is not None:
            return Draining("the daemon is draining and takes no new work. Send it to another, or after the restart.")
        if request.cannot_retry:
            return None
        if request.client in self._stalled:
            return unread_replies()
        if fleet.crashes.count >= GIVE_UP_AFTER and not fleet.ready_workers():
            return NotReady(fleet.problem(now) or "", max(0.0, fleet.crashes.retry_at - now))
        return None

    def _make_room(self, request: Request, fleet: Fleet, out: list[PoolCommand]) -> Overloaded | None:
        queue, limits = fleet.placement.queue, fleet.limits
        while queue.slots:  # An empty queue takes any one request, or a large group could never run.
            too_many_bytes = queue.size + request.size > limits.max_queued_bytes
            if not too_many_bytes and (request.cannot_retry or queue.slots + request.slots <= limits.max_queued):
                break
            if fleet.placement.awaited:  # An uneven spread is better than a refusal.
                fleet.placement.awaited = 0
                fleet.placement.place(request.submitted_at, out)
                continue
            setting = "max_queued_bytes" if too_many_bytes else "max_queued"
            full = Overloaded(
                f"the queue of {fleet.env} is full, with {queue.slots:,} slots and {queue.size:,} bytes. "
                f"Send less at once, or raise {setting} ({getattr(limits, setting):,}).",
                self._retry_hint(fleet, request.submitted_at),
            )
            displaced = queue.displaced_by(request, by_size=too_many_bytes)
            if displaced is None:
                return full
            self._end(e.Refuse(displaced, full), out)
        return None

    @staticmethod
    def _retry_hint(fleet: Fleet, now: float) -> float:
        """Suggest half the time that the next request has waited, so that a retry comes before the queue empties."""
        head = fleet.placement.queue.peek()
        return min(5.0, max(0.1, (now - head.submitted_at) / 2 if head else 1.0))

    def _on_finished(self, event: e.Finished, now: float, out: list[PoolCommand]) -> None:
        worker = self.worker(event.worker)
        request = worker and worker.running.get(event.attempt)
        if worker is None or request is None:
            return  # The attempt was superseded, or holds no more slots.
        fleet = self.fleets[worker.env]
        worker.heard_at = fleet.crashes.worked_at = now
        if not request.ended:
            self._forget(request)
            out.append(e.Deliver(request, event.reply))
        if fleet.crashes.count and worker.since >= fleet.crashes.last_at:
            fleet.crashes.clear()
        fleet.placement.release(worker, request, event.held, now, out)
        fleet.placement.place(now, out)

    def _on_slots_freed(self, event: e.SlotsFreed, now: float, out: list[PoolCommand]) -> None:
        if (worker := self.worker(event.worker)) and (request := worker.running.get(event.attempt)):
            worker.heard_at = now
            placement = self.fleets[worker.env].placement
            placement.release(worker, request, event.held, now, out)
            placement.place(now, out)

    def _on_cancel_requested(self, event: e.CancelRequested, now: float, out: list[PoolCommand]) -> None:
        if request := self.requests.get(event.client, {}).get(event.id):
            self._end(e.ConfirmCancel(request), out)
            self.fleets[request.env].placement.place(now, out)

    def _on_operator_cancelled(self, event: e.OperatorCancelled, now: float, out: list[PoolCommand]) -> None:
        if request := self.requests.get(event.client, {}).get(event.id):
            cause = f"an operator cancelled this request after {now - request.submitted_at:.1f} s"
            self._end(e.Fail(request, TraceError(_phase(request), cause, code="cancelled")), out)
            self.fleets[request.env].placement.place(now, out)

    def _on_client_gone(self, event: e.ClientGone, now: float, out: list[PoolCommand]) -> None:
        for request in list(self.requests.get(event.client, {}).values()):
            self._end(e.ConfirmCancel(request), out)
        self.paused_since.pop(event.client, None)
        self._on_client_stalled(e.ClientStalled(event.client, False), now, out)

    def _on_client_paused(self, event: e.ClientPaused, now: float, out: list[PoolCommand]) -> None:
        requests = self.requests.get(event.client, {}).values()
        if event.paused and event.client not in self.paused_since:
            self.paused_since[event.client] = now
            for request in requests:
                self._deadlines.remove(request)
        elif not event.paused and event.client in self.paused_since:
            pause = now - self.paused_since.pop(event.client)
            for request in requests:
                request.deadline += pause
                self._deadlines.add(request)

    def _on_client_stalled(self, event: e.ClientStalled, now: float, out: list[PoolCommand]) -> None:
        (self._stalled.add if event.stalled else self._stalled.discard)(event.client)
        for fleet in self.fleets.values():
            queue = fleet.placement.queue
            (queue.pause if event.stalled else queue.resume)(event.client)
            fleet.placement.place(now, out)

    def _on_worker_ready(self, event: e.WorkerReady, now: float, out: list[PoolCommand]) -> None:
        worker = self.worker(event.worker)
        if worker is None or worker.state is not WorkerState.STARTING:
            out.append(e.Retire(event.worker))  # A worker retired while starting missed the first Retire.
            return
        fleet = self.fleets[worker.env]
        worker.since = worker.heard_at = now
        fleet.placement.open(worker)
        fleet.reconcile(now, out)

    def _on_worker_joined(self, event: e.WorkerJoined, now: float, out: list[PoolCommand]) -> None:
        self.fleets[event.env].workers[event.worker] = Worker(event.worker, event.env, None, since=now)
        self._on_worker_ready(e.WorkerReady(event.worker), now, out)

    def _on_worker_beat(self, event: e.WorkerBeat, now: float, out: list[PoolCommand]) -> None:
        worker = self.worker(event.worker)
        if worker is None:
            return
        worker.heard_at, worker.lag, worker.grace = now, event.lag, event.grace
        fleet = self.fleets[worker.env]
        # Do not recycle a worker that has served nothing: its replacement would be just as large.
        too_large = fleet.limits.max_memory and event.memory > fleet.limits.max_memory and worker.served
        if too_large or event.tainted:
            self._on_recycle_worker(e.RecycleWorker(worker.id), now, out)

    def _on_recycle_worker(self, event: e.RecycleWorker, now: float, out: list[PoolCommand]) -> None:
        if (worker := self.worker(event.worker)) and not worker.unfit:
            worker.unfit = True
            self.fleets[worker.env].reconcile(now, out)

    def _on_template_lost(self, event: e.TemplateLost, now: float, out: list[PoolCommand]) -> None:
        for worker in filter(None, map(self.worker, event.workers)):
            self.fleets[worker.env].placement.cordon(worker)

    def _on_worker_exited(self, event: e.WorkerExited, now: float, out: list[PoolCommand]) -> None:
        if worker := self.worker(event.worker):
            self._lose(worker, event.cause, event.evidence, now, out)
            self.fleets[worker.env].reconcile(now, out)
        out.append(e.Sweep(event.worker))

    def _lose(self, worker: Worker, cause: str, evidence: e.Evidence, now: float, out: list[PoolCommand]) -> None:
        fleet = self.fleets[worker.env]
        placement = fleet.placement
        placement.remove(worker)
        young_and_idle = worker.state is WorkerState.READY and not worker.served and now - worker.since < STABLE_SECONDS
        if worker.state is WorkerState.STARTING or young_and_idle:
            fleet.crashes.add(cause, now)

        named, others, sole = fleet.blame.judge(worker, cause, evidence, now)
        suspects = {*named, *others}
        for request in worker.running.values():
            request.held, request.torn_down = 0, False
            if request.ended:
                continue
            request.worker = None
            guilty = request is sole and request.strikes >= fleet.limits.max_attempts
            if error := _reason_not_to_retry(request, guilty, fleet.limits, cause):
                self._forget(request)
                out.append(e.Fail(request, error))
                if guilty:
                    fleet.crashes.add_culprit(request, cause, now)
            elif request not in suspects:
                placement.queue.push_front(request)
        for requests in (named, others):
            fleet.isolation.add([request for request in requests if not request.ended], now)

        if fleet.crashes.count >= GIVE_UP_AFTER and (problem := fleet.problem(now)):
            cannot_start = worker.state is WorkerState.STARTING and not fleet.ready_workers()
            tasks_kill = fleet.crashes.culprits and fleet.crashes.worked_at < fleet.crashes.last_at
            error = TraceError(Phase.WORKER, problem, retryable=True, code="crash_loop")
            for request in placement.waiting():
                # If workers still start, fail only the requests that were in two or more crashes.
                if cannot_start or (request.deaths > 1 and tasks_kill):
                    self._end(e.Fail(request, error), out)

    def _on_reload(self, event: e.Reload, now: float, out: list[PoolCommand]) -> None:
        fleet = self.fleets[event.env]
        fleet.generation = event.generation
        fleet.crashes.clear()
        fleet.reconcile(now, out)

    def _on_drain(self, event: e.Drain, now: float, out: list[PoolCommand]) -> None:
        ends = now + event.grace
        self._drain_ends = ends if self._drain_ends is None else min(self._drain_ends, ends)
        self._end_drain_if_due(now, out)

    def _end_drain_if_due(self, now: float, out: list[PoolCommand]) -> None:
        if self._drain_ends is None or now < self._drain_ends:
            return
        cause = "the daemon stopped before this finished. Raise drain_timeout to give work longer."
        for request in [request for requests in self.requests.values() for request in requests.values()]:
            error = TraceError(_phase(request), cause, retryable=request.repeatable, code="shutdown")
            self._end(e.Fail(request, error), out)

    def _on_tick(self, event: e.Tick, now: float, out: list[PoolCommand]) -> None:
        for request in self._deadlines.expired(now):
            self._expire(request, event.silent, now, out)
        self._end_drain_if_due(now, out)
        for fleet in self.fleets.values():
            for worker in list(fleet.workers.values()):
                if cause := _reason_to_kill(worker, fleet.limits, now):
                    out.append(e.Kill(worker.id, cause))
                    # Do not wait for the exit: the process may be stuck in the kernel, or its machine cut off.
                    self._lose(worker, cause, event.silent.get(worker.id, e.Evidence()), now, out)
            fleet.placement.queue.rescue_starved(now)
            fleet.reconcile(now, out)

    def _expire(self, request: Request, silent: dict[str, e.Evidence], now: float, out: list[PoolCommand]) -> None:
        if request.crash:
            cause = f"this task killed its worker, and no retry ended in time. The worker {request.crash}."
            self._end(e.Fail(request, TraceError(Phase.WORKER, cause, retryable=False, code="worker_died")), out)
            return
        if request.worker and not request.overdue:
            self._deadlines.remove(request)
            request.overdue = True
            request.deadline += DEADLINE_GRACE
            self._deadlines.add(request)
            return
        where = "in a worker that did not answer" if request.worker else "in the queue"
        problem = self.fleets[request.env].problem(now)
        advice = f": {problem}" if problem else ". Raise the timeout, or add workers."
        if request.worker and request.worker.id in silent and silent[request.worker.id].executing == (request.attempt,):
            advice = ": this task's code blocks the event loop."
        cause = f"the deadline passed after {now - request.submitted_at:.1f} s, {where}{advice}"
        self._end(e.Fail(request, TraceError(_phase(request), cause, retryable=True, code="deadline")), out)

    def _end(self, outcome: e.Fail | e.Refuse | e.ConfirmCancel, out: list[PoolCommand]) -> None:
        """End a request that is queued or running. A running request keeps its slots until its worker frees them."""
        request = outcome.request
        if request.worker:
            out.append(e.AbortAttempt(request.worker.id, request.attempt))
        else:
            self.fleets[request.env].placement.withdraw(request)
        self._forget(request)
        out.append(outcome)

    def _forget(self, request: Request) -> None:
        request.ended = True
        request.worker = None
        if request.client not in self.paused_since:
            self._deadlines.remove(request)
        requests = self.requests[request.client]
        del requests[request.id]
        if not requests:
            del self.requests[request.client]


def unread_replies() -> Overloaded:
    return Overloaded("this client has too many unread replies. Read them, then send again.", 1.0)


def _phase(request: Request) -> str:
    return "worker" if request.worker else "queue"


def _reason_not_to_retry(request: Request, guilty: bool, limits: Limits, cause: str) -> TraceError | None:
    if not request.repeatable:
        text = f"the worker {cause}, and {request.env} does not allow a request to run twice"
    elif guilty:
        text = (
            f"this task killed its worker: {int(request.strikes)} died while running its code, or nothing else "
            f"(max_attempts is {limits.max_attempts}). The last one {cause}."
        )
    else:
        return None
    return TraceError(Phase.WORKER, text, retryable=False, code="worker_died")


def _reason_to_kill(worker: Worker, limits: Limits, now: float) -> str | None:
    if worker.state is WorkerState.STARTING:
        late = now - worker.since > limits.start_timeout
        return f"was not ready after {limits.start_timeout:g} s (start_timeout)" if late else None
    if worker.state is WorkerState.STOPPING:
        return f"had not exited after {STOP_TIMEOUT:g} s" if now - worker.since > STOP_TIMEOUT else None
    late = now - worker.heard_at > limits.stall_timeout + worker.grace
    return f"stalled: its event loop was silent for {limits.stall_timeout:g} s (stall_timeout)" if late else None
