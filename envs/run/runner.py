"""Runs a worker's requests: rollouts, their rewards, and the deadline over both."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, Self

import structlog

from ...inference.engine import Inference
from ...inference.session import MAX_SECONDS
from ...protocol.errors import BadRequest
from ...protocol.job import Job
from ...protocol.messages import Budgets
from ...protocol.trace import Phase, Timings, Trace
from ...protocol.wording import leaves
from ...runtimes.manager import Sandboxes
from ...runtimes.owner import Owner
from ...system.tasks import TaskWatch
from ..chat import Chat
from ..load.loaded import LoadedEnv
from ..rollout import Rollout
from ..scope.faults import BudgetSpent
from ..scope.ownership import install_adoption
from ..scope.scope import NeedsLiveRollout, Scope
from ..scope.shared import Shared
from ..scope.threads import Inline, Threads
from . import credit
from .scoring import Scoring

log = structlog.get_logger()

GROUP_GRACE = 1.0  # Seconds that a group reward gets at least.
NOTICE_TIME = 0.25  # Seconds after `max_seconds` for a model call, a tool or an agent to end in its own way.

Step = Callable[[Rollout], Coroutine[Any, Any, None]]


class Runner:
    """One for each worker. With `debug`, plain functions run on the main thread and rewards have no time limit.

    Each member's trace is reported to its job as soon as it is final. `run` and `score` return after the teardowns.
    """

    def __init__(
        self, loaded: LoadedEnv, inference: Inference, sandboxes: Sandboxes, owner: Owner, *, debug: bool = False
    ) -> None:
        modules = loaded.modules | {Chat.__module__, Rollout.__module__}  # As in gather(chat.send(), chat.send()).
        self._loaded = loaded
        self._shared = Shared(loaded.env, modules, inference, sandboxes, owner, Inline() if debug else Threads())
        self._scoring = Scoring(loaded.scorers, None if debug else loaded.reward_timeout)

    async def __aenter__(self) -> Self:
        install_adoption()
        self._shared.threads.attach()
        await self._loaded.env.setup()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._shared.aclose()
        try:
            await self._loaded.env.teardown()
        except Exception:
            log.exception("teardown failed", env=self._loaded.info.name)

    @property
    def tainted(self) -> str | None:
        """Why this worker should be recycled: it holds something that cannot be stopped."""
        if label := self._shared.threads.hung(self._loaded.reward_timeout):
            return f"{label} hangs in a thread"
        return "a rollout ignores cancellation" if self._shared.stuck else None

    async def run(self, job: Job) -> list[Trace]:
        task = self._loaded.task(job.task_idx, job.request.task)
        self._shared.inference.check(job.request.model)
        self._check_grouping(job)
        budgets = self._loaded.budgets(job.request.budgets)
        members = []
        for member in job.phases:
            trace = Trace(
                id=f"{job.id}-{member}",
                env=self._loaded.info.name,
                task_idx=job.task_idx,
                task=job.request.task if job.task_idx is None else None,
                attempts=job.attempts,
                timings=Timings(started=time.time(), queue=job.queued),
                policy_version=job.policy_version,
                tags=job.tags,
                dropped=job.spare,
            )
            members.append(Rollout(task, trace, Scope(self._shared, job, member, task, trace, budgets)))
        await self._complete(job, members, self._attempt, timed=True)
        return [r.trace for r in members]

    async def score(self, job: Job) -> list[Trace]:
        """Apply today's rewards to saved traces. One that failed before its scoring began comes back as it was."""
        traces = job.request.traces
        if not traces:
            raise BadRequest("score needs at least one trace")
        self._check_grouping(job)
        for scorer in self._loaded.scorers:
            if "box" in scorer.wants.values():
                raise NeedsLiveRollout(str(scorer), "sandbox")
        unscorable = [m for m in job.phases if (error := traces[m].error) and error.phase != Phase.SCORING]
        members = [self._restore(job, member) for member in job.phases if member not in unscorable]
        for member in unscorable:
            job.report(member, traces[member], freed=True)
        if members:
            await self._complete(job, members, self._score, timed=False)
        return traces

    def _check_grouping(self, job: Job) -> None:
        if self._scoring.group and not job.grouped:
            name = self._loaded.info.name
            raise BadRequest(f"{name} has a group reward, so it scores only whole groups. Use run_group.")

    def _restore(self, job: Job, member: int) -> Rollout:
        trace = job.request.traces[member]
        named = trace.task_idx is not None or trace.task is not None
        task = self._loaded.task(*((trace.task_idx, trace.task) if named else (job.task_idx, job.request.task)))
        if trace.error:
            ended = trace.error.stop_condition or _infer_stop_condition(
                trace, self._loaded.budgets(job.request.budgets)
            )
            trace.error, trace.stop_condition = None, ended
        credit.clear(trace)
        trace.timings.scoring, trace.timings.by_reward = 0.0, {}
        return Rollout(task, trace, Scope(self._shared, job, member, task, trace, Budgets(), rescoring=True))

    async def _complete(self, job: Job, members: list[Rollout], step: Step, timed: bool) -> None:
        started = time.monotonic()
        spare, kept = job.spare, []  # A member that fails uses up a spare, so that an error displaces no score.
        wanted = len(members) - spare

        def settle(r: Rollout) -> None:
            nonlocal spare
            if timed and not r.trace.timings.total:
                r.trace.timings.total = time.monotonic() - started
            r.scope.close()
            if spare and (r.trace.error or len(kept) == wanted):
                spare -= 1
                r.scope.session.drop()
                r.scope.deliver(None)
                return
            kept.append(r)
            if r.trace.error or not self._scoring.group:
                self._deliver(r)

        try:
            tasks = [r.scope.start(_run_member(r, step, settle)) for r in members]
            await _supervise(tasks, job, job.deadline, (lambda: len(kept) == wanted) if spare else None)
            late = [r for r in members if r.scope.stage is not Phase.TEARDOWN]
            for r in late:
                r.scope.interrupt() if len(kept) == wanted else r.scope.expire()
            if self._scoring.group:
                for r in late if len(kept) == wanted else ():
                    settle(r)
                late = [r for r in late if r.scope.stage is not Phase.TEARDOWN]
                if healthy := [r for r in members if r in kept and r.trace.error is None]:
                    await self._complete_group(healthy, job)
            for r in late:  # Last, as code that is being cancelled can block the event loop.
                settle(r)
        except BaseException:
            for r in members:
                if r.scope.stage is not Phase.TEARDOWN:
                    r.scope.interrupt()
                    r.scope.close()
                r.scope.deliver(None)
            raise
        finally:
            for r in members:
                await r.scope.wait_closed()

    async def _complete_group(self, members: list[Rollout], job: Job) -> None:
        for r in members:
            r.scope.begin_scoring()
        scoring = members[0].scope.start(self._scoring.score_group(members))
        # One member that hung until the deadline must not cost the others their group reward.
        await _supervise([scoring], job, job.deadline and max(job.deadline, job.trainer.clock.now() + GROUP_GRACE))
        for r in members:
            r.scope.record_turns() if scoring.done() else r.scope.expire()
            r.scope.close()
            self._deliver(r)

    def _deliver(self, r: Rollout) -> None:
        self._scoring.total(r.trace)
        r.scope.deliver(r.trace)

    async def _attempt(self, r: Rollout) -> None:
        try:
            rollout = self._loaded.env.rollout(r.task, r)
            await (_within_max_seconds(rollout, r.scope) if r.scope.session.ends_at else rollout)
        except BaseException as error:
            if not all(isinstance(leaf, BudgetSpent) for leaf in leaves(error)):
                r.scope.blame(error)
        if not r.scope.interrupted:
            await r.scope.end_rollout()
            if r.trace.error is None:
                await self._score(r)

    async def _score(self, r: Rollout) -> None:
        r.scope.begin_scoring()
        await self._scoring.score_rollout(r)
        r.scope.record_turns()


async def _run_member(r: Rollout, step: Step, settle: Callable[[Rollout], None]) -> None:
    try:
        await step(r)
    except BaseException as error:
        if r.scope.refuses(error):
            raise
        r.scope.blame(error)
    # After an interruption the trace has gone, and only what the environment opened since is left to close.
    r.scope.close() if r.scope.interrupted else settle(r)


async def _within_max_seconds(rollout: Coroutine[Any, Any, None], scope: Scope) -> None:
    """Cancel a rollout that is in its own code when its time is up. One that was told of the end may wrap up."""
    session = scope.session
    limit = session.playtime.timeout_at((session.ends_at or 0) + NOTICE_TIME)
    try:
        async with limit:
            session.on_stop = limit.disarm
            await rollout
    except TimeoutError:
        if not limit.expired():
            raise
    finally:
        session.on_stop = None
    if limit.expired():
        session.stop(MAX_SECONDS)


async def _supervise(
    tasks: list[asyncio.Task[None]], job: Job, deadline: float | None, enough: Callable[[], bool] | None = None
) -> None:
    """Wait until the tasks have ended, or `enough` of them, or the deadline. Raises what one of them raises."""
    watch = TaskWatch(tasks)
    while watch.running and not (enough and enough()):
        timeout = None if deadline is None else job.trainer.clock.wait_for(deadline)
        await watch.next_end(timeout)
        if watch.error:
            raise watch.error
        if timeout == 0:
            return


def _infer_stop_condition(trace: Trace, budgets: Budgets) -> str:
    """How a rollout had ended, for a trace from release 0.1, in which a failed reward overwrote that."""
    trained = [turn for turn in trace.turns if turn.trained]
    if not trace.truncated or (trained and trained[-1].finish_reason == "length"):
        return "completed"
    return "max_turns_reached" if budgets.max_turns and len(trained) >= budgets.max_turns else "truncated"
