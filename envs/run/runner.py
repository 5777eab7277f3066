"""Runs a worker's requests: rollouts, their rewards, and the deadline over both."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Self

import structlog

from ...protocol.errors import BadRequest, Refused
from ...protocol.job import Job
from ...protocol.messages import Budgets
from ...protocol.trace import Timings, Trace, TraceError
from ...protocol.wording import format_traceback, leaves
from .. import chat, rollout
from ..rollout import NeedsSandbox, Rollout
from ..scope.faults import BudgetSpent, trace_error
from ..scope.scope import Scope, TaskAdopter, Worker, current_scope
from ..scope.threads import Inline, Threads
from .scoring import Scoring

if TYPE_CHECKING:
    from ...inference.engine import Inference
    from ...runtimes.manager import Sandboxes
    from ...runtimes.owner import Owner
    from ..load.loading import LoadedEnv

log = structlog.get_logger()

GROUP_GRACE = 1.0  # Seconds that a group reward gets at least.

Step = Callable[[Rollout], Coroutine[Any, Any, None]]


class Runner:
    """One for each worker. With `debug`, plain functions run on the main thread and rewards have no time limit."""

    def __init__(
        self, loaded: LoadedEnv, inference: Inference, sandboxes: Sandboxes, owner: Owner, *, debug: bool = False
    ) -> None:
        threads = Inline() if debug else Threads()
        files = loaded.source_files | {chat.__file__, rollout.__file__}
        self._loaded = loaded
        self._worker = Worker(loaded.env, inference, sandboxes, owner, threads, files)
        self._scoring = Scoring(loaded.scorers, threads, None if debug else loaded.reward_timeout)

    async def __aenter__(self) -> Self:
        TaskAdopter.install()
        await self._loaded.env.setup()
        return self

    async def __aexit__(self, *_: object) -> None:
        closers = [service.aclose for service in reversed(self._worker.services.values())]
        for close in (*closers, self._loaded.env.teardown):
            try:
                await close()
            except Exception:
                log.exception("teardown failed", env=self._loaded.info.name)

    @property
    def tainted(self) -> str | None:
        """Why this worker should be recycled: it holds something that cannot be stopped."""
        if label := self._worker.threads.hung(self._loaded.reward_timeout):
            return f"{label} hangs in a thread"
        return "a rollout ignores cancellation" if self._worker.stuck else None

    async def run(self, job: Job) -> list[Trace]:
        task = self._loaded.task(job.task_idx, job.request.task)
        self._worker.inference.check(job.request.model)
        self._check_grouping(job)
        budgets = self._loaded.budgets(job.request.budgets)
        members = []
        for index in range(job.n):
            trace = Trace(
                id=f"{job.id}-{index}",
                env=self._loaded.info.name,
                task_idx=job.task_idx,
                task=job.request.task if job.task_idx is None else None,
                attempts=job.attempts,
                timings=Timings(started=time.time(), queue=job.queued),
                policy_version=job.policy_version,
                tags=job.tags,
            )
            session = self._worker.inference.session(job, trace, budgets)
            members.append(Rollout(task, trace, Scope(self._worker, job, session)))
        job.phase = "rollout"
        await self._complete(job, members, self._attempt)
        return [r.trace for r in members]

    async def score(self, job: Job) -> list[Trace]:
        """Today's rewards on saved traces. One that failed before its scoring began comes back as it was."""
        traces = job.request.traces
        if not traces:
            raise BadRequest("score needs at least one trace")
        self._check_grouping(job)
        for scorer in self._loaded.scorers:
            if "box" in scorer.wants.values():
                raise NeedsSandbox(str(scorer))
        members = [
            self._restore(job, trace) for trace in traces if trace.error is None or trace.error.phase == "scoring"
        ]
        job.phase = "scoring"
        if members:
            await self._complete(job, members, self._rescore)
        return traces

    def _check_grouping(self, job: Job) -> None:
        if self._scoring.group and not job.grouped:
            raise BadRequest(
                f"{self._loaded.info.name} has a group reward, so it scores only whole groups. Use run_group."
            )

    def _restore(self, job: Job, trace: Trace) -> Rollout:
        named = trace.task_idx is not None or trace.task is not None
        task = self._loaded.task(*((trace.task_idx, trace.task) if named else (job.task_idx, job.request.task)))
        if trace.error:
            trace.error, trace.stop_condition = None, "completed"
        trace.reward, trace.rewards, trace.timings.scoring = None, {}, 0.0
        scope = Scope(self._worker, job, self._worker.inference.session(job, trace, Budgets()))
        scope.rescoring, scope.phase = True, "scoring"
        return Rollout(task, trace, scope)

    async def _complete(self, job: Job, members: list[Rollout], step: Step) -> None:
        await self._supervise(job.deadline, members, [self._run_member(r, step) for r in members])
        if self._scoring.group and (healthy := [r for r in members if r.trace.error is None]):
            # One member that hung until the deadline must not cost the others their group reward.
            deadline = job.deadline and max(job.deadline, asyncio.get_running_loop().time() + GROUP_GRACE)
            for r in healthy:
                r.scope.phase = job.phase = "scoring"
            await self._supervise(deadline, healthy, [self._score_group(healthy)])
        for r in members:
            self._scoring.total(r.trace)

    async def _supervise(
        self, deadline: float | None, members: list[Rollout], work: list[Coroutine[Any, Any, None]]
    ) -> None:
        """Run `work` until the deadline. It gets tasks of its own, so code that swallows a cancel cannot hold us."""
        loop = asyncio.get_running_loop()
        tasks = [loop.create_task(coroutine) for coroutine in work]
        late: list[Rollout] = []
        try:
            await asyncio.wait(tasks, timeout=None if deadline is None else deadline - loop.time())
        finally:
            if pending := {task for task in tasks if not task.done()}:
                late = self._expire(members)
                await self._worker.stop(pending)
        for r in late:
            self._record_turns(r)
        errors = [error for task in tasks if task.done() and not task.cancelled() and (error := task.exception())]
        if errors:
            raise errors[0]

    def _expire(self, members: list[Rollout]) -> list[Rollout]:
        """Mark the unfinished members before they are cancelled, while it is still known what they wait for."""
        late = [r for r in members if r.scope.phase != "done"]
        for r in late:
            r.scope.stopping = True
            phase = "model" if r.scope.calls and r.scope.phase == "rollout" else r.scope.phase
            doing = {"model": "waiting for the model", "scoring": "scoring"}.get(phase, "running the environment")
            r.trace.fail(TraceError(phase, f"the deadline passed while {doing}. Raise `timeout`.", True, "deadline"))
        return late

    async def _run_member(self, r: Rollout, step: Step) -> None:
        current_scope.set(r.scope)
        started = time.monotonic()
        try:
            await step(r)
        except BaseException as error:
            if r.scope.rescoring and isinstance(error, Refused):
                raise
            self._blame(r, error)
        finally:
            if not r.scope.rescoring:
                r.trace.timings.total = time.monotonic() - started
            await r.scope.aclose()

    def _blame(self, r: Rollout, error: BaseException) -> None:
        scope, trace = r.scope, r.trace
        if scope.stopping:
            if trace.error and not trace.error.traceback and not scope.calls and trace.error.phase != "model":
                trace.error.traceback = format_traceback(error)  # Shows where it hung.
            return
        self._check_swallowed(r)  # What the environment raised next is only a consequence.
        fault = trace_error(error, scope.phase, "the rollout")
        if scope.refusals and fault.code == "exception":
            fault.cause += f" (after {r.stopped}, for which send() gave an empty answer; check `r.stopped`)"
        trace.fail(fault)

    async def _attempt(self, r: Rollout) -> None:
        try:
            await self._loaded.env.rollout(r.task, r)
        except BaseException as error:
            if not all(isinstance(leaf, BudgetSpent) for leaf in leaves(error)):
                self._blame(r, error)
        try:
            await r.scope.stop_tasks()  # They could still change what the rewards read.
        finally:
            self._record_turns(r)
        self._check_swallowed(r)
        self._check_awaited(r)
        if r.trace.error is None:
            await self._rescore(r)

    async def _rescore(self, r: Rollout) -> None:
        r.scope.phase = r.scope.job.phase = "scoring"
        await self._scoring.score_rollout(r)
        self._after_scoring(r)

    async def _score_group(self, members: list[Rollout]) -> None:
        first = members[0].scope
        current_scope.set(first)
        try:
            await self._scoring.score_group(members)
            for r in members:
                self._after_scoring(r)
        except BaseException:
            if not first.stopping:
                raise
        finally:
            for r in members:
                await r.scope.aclose()

    def _after_scoring(self, r: Rollout) -> None:
        if r.scope.used_model:
            self._record_turns(r)
        self._check_swallowed(r)

    def _record_turns(self, r: Rollout) -> None:
        r.scope.used_model = False
        r.scope.session.finish()

    def _check_swallowed(self, r: Rollout) -> None:
        if failure := r.scope.fault():
            r.trace.fail(trace_error(failure, r.scope.phase, "the rollout"))

    def _check_awaited(self, r: Rollout) -> None:
        for coroutine in r.scope.to_await:
            if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
                coroutine.close()
                if not r.scope.refusals:  # A budget may have ended it before it got that far.
                    cause = f"{coroutine.__qualname__}() was never awaited. Put `await` before it."
                    r.trace.fail(TraceError("rollout", cause, False, "exception"))
        r.scope.to_await.clear()
