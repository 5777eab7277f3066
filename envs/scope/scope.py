"""What one rollout owns, from its start to the end of its teardown."""

import asyncio
import contextvars
import functools
import inspect
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from subprocess import Popen
from typing import Any, Self, TypeVar, cast

import structlog

from ...inference.completion import Completion
from ...inference.replay import CallLog
from ...inference.session import Session
from ...protocol.errors import BadRequest, Failure, Refused
from ...protocol.inspection import RunningRollout, Wait
from ...protocol.job import Job
from ...protocol.messages import Budgets
from ...protocol.trace import Message, Phase, Trace, TraceError
from ...protocol.wording import format_stack
from ...runtimes import Sandbox, SandboxSpec
from ...runtimes.manager import asked_permits
from ...system.linux import kill_tree
from ...system.marker import marked
from ...system.tasks import awaited_frames, format_task_stacks
from ...system.weak_context import WeakContextVar
from .faults import BudgetSpent, deadline_error, trace_error
from .shared import Shared, folder_of

log = structlog.get_logger()

T = TypeVar("T")
AsyncT = TypeVar("AsyncT", bound=Callable[..., Coroutine[Any, Any, Any]])
ChildProcess = Popen[Any] | asyncio.subprocess.Process

MAX_REFUSALS = 16  # Ends a loop that starts a new chat each time round.
_TIMINGS = {Phase.TOOL: "tools", Phase.SANDBOX: "sandbox", Phase.SCORING: "scoring"}
_SPLITS = {Phase.TOOL: "by_tool", Phase.SCORING: "by_reward"}


class NeedsLiveRollout(BadRequest):
    def __init__(self, who: str, what: str) -> None:
        super().__init__(
            f"{who} needs the rollout's live {what}, which saved traces do not have. Run the eval again, "
            "or have the rollout save what the reward needs in `r.info`."
        )


class Scope:
    """One member of a job. Its stage goes from ROLLOUT to SCORING to TEARDOWN, and again through the last two if the
    group has a reward. Only the runner moves it on."""

    __slots__ = (
        *("_activities", "_boxes", "_closed_once", "_failure", "_final", "_interrupted", "_job", "_member", "_opened"),
        *("_processes", "_refusals", "_rescoring", "_runner", "_stack", "_stage", "_tasks", "_teardown", "_to_await"),
        *("__weakref__", "_changed_at", "_kept_permits", "session", "shared", "task", "trace"),
    )

    def __init__(
        self, shared: Shared, job: Job, member: int, task: Any, trace: Trace, budgets: Budgets, rescoring: bool = False
    ) -> None:
        self.shared, self.task, self.trace = shared, task, trace
        self.session: Session = shared.inference.session(job, trace, budgets, CallLog(job, member))
        self.session.derive_seed(member)
        self._job, self._member, self._rescoring = job, member, rescoring
        self._interrupted = self._closed_once = self._final = False
        self._failure: Failure | None = None
        self._refusals = 0
        self._activities: list[Activity] = []
        self._to_await: list[Coroutine[Any, Any, Any]] = []
        self._boxes: dict[Sandbox, bool] = {}  # Whether each is still open. Oldest first.
        self._kept_permits: tuple[int, ...] = ()  # Whichever task opens a kept sandbox, the whole rollout holds it.
        self._opened: dict[Hashable, Any] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._processes: list[tuple[Activity | None, ChildProcess]] = []
        self._stack: AsyncExitStack | None = None
        self._runner: asyncio.Task[None] | None = None
        self._teardown: asyncio.Task[None] | None = None
        self._enter(Phase.SCORING if rescoring else Phase.ROLLOUT)
        job.live[member] = self.describe

    @property
    def stage(self) -> Phase:
        return self._stage

    @property
    def interrupted(self) -> bool:
        """Whether a cancel or the deadline has ended it. Any other CancelledError is the environment's own."""
        return self._interrupted

    @property
    def box(self) -> Sandbox:
        """The sandbox that was opened last, of those that are open now."""
        for box, is_open in reversed(self._boxes.items()):
            if is_open:
                return box
        if self._rescoring:
            raise NeedsLiveRollout("a reward", "sandbox")
        fix = "" if self._stage is Phase.ROLLOUT else ", and set `keep_sandbox = True`"
        raise self.bug(f"no sandbox is open. Open one with `async with r.sandbox()`{fix}.")

    def bug(self, cause: str) -> Failure:
        """A failure that is the fault of the environment's code."""
        return Failure(cause, phase=Phase.ROLLOUT if self._stage is Phase.ROLLOUT else Phase.SCORING, code="exception")

    def fail(self, failure: Failure) -> Failure:
        """Note a failure, which then fails the rollout even if the environment catches it."""
        self._failure = self._failure or failure
        return failure

    def refuses(self, error: BaseException) -> bool:
        """Whether this error refuses the whole request, as saved traces cannot be scored."""
        return self._rescoring and isinstance(error, Refused)

    def doing(self, phase: Phase, name: str | None = None, detail: Any = None) -> "Activity":
        """`name` and `detail` say what is awaited, such as a tool and its arguments."""
        return Activity(self, phase, name, detail)

    def seconds_for(self, limit: float | None) -> float | None:
        """The time that a tool may take: its own limit, or what is left of `max_seconds` if that is less."""
        if (ends_at := self.session.ends_at) and self._stage is Phase.ROLLOUT:
            left = round(max(0.0, ends_at - self.session.playtime.now()) + 0.01, 2)
            return left if limit is None else min(limit, left)
        return limit

    async def complete(self, messages: list[Message], *, trained: bool, **options: Any) -> Completion:
        """One model call, with the options of `Session.complete`."""
        if self._interrupted or self._stage is Phase.TEARDOWN or (trained and self._stage is not Phase.ROLLOUT):
            await asyncio.sleep(0)  # A loop that swallows this must not block the worker.
            raise (asyncio.CancelledError if self._interrupted else BudgetSpent)("the rollout has ended")
        if self._rescoring and options.get("model") is None:
            self.shared.inference.check(self.session.model)
        with self.doing(Phase.MODEL):
            return await self.session.complete(messages, trained=trained, **options)

    async def note_refusal(self, cause: str, repeated: bool) -> None:
        """Count a call that a budget refused. Raises BudgetSpent if the environment keeps asking."""
        self._refusals += 1
        await asyncio.sleep(0)
        if (repeated or self._refusals > MAX_REFUSALS) and not self._is_doing(Phase.MODEL):
            raise BudgetSpent(cause)

    @asynccontextmanager
    async def sandbox(self, spec: SandboxSpec | None, keep: bool | None) -> AsyncIterator[Sandbox]:
        env = self.shared.env
        spec = (env.sandbox_for(self.task) or SandboxSpec()).refine(spec).relative_to(folder_of(type(env)))
        async with AsyncExitStack() as block:
            stack = self._exits() if (env.keep_sandbox if keep is None else keep) else block
            asked_permits.set((*self._kept_permits, *asked_permits.get()))
            try:
                with (
                    self.doing(Phase.SANDBOX, "open"),
                    self.session.clock.stopped(),
                ):  # A slow start is not the policy's.
                    box = await stack.enter_async_context(self.shared.sandboxes.open(spec))
            except Failure as failure:
                self.fail(failure)
                raise
            self._kept_permits += () if stack is block else asked_permits.get()[-1:]
            box.watch = _sandbox_call
            self._boxes[box] = True  # It stays listed, as its faults count for as long as the rollout lasts.
            stack.callback(self._boxes.__setitem__, box, False)
            yield box

    def on_teardown(self, close: Callable[[], Awaitable[None]]) -> None:
        """Call `close` after the rewards, also when the rollout fails or is cancelled."""
        self._exits().push_async_callback(close)

    async def once(self, owner: object, make: Callable[[], Awaitable[T]]) -> T:
        """This rollout's one value for `owner`, such as a toolset's tools."""
        # The owner is kept too, so that its id is not reused.
        _, lock, made = self._opened.setdefault(id(owner), (owner, asyncio.Lock(), []))
        async with lock:
            if not made:
                made.append(await make())
        return made[0]

    def check_live(self, what: str, has_state: bool) -> None:
        """Raise if it is too late to open `what`. A new copy with state would not know what the model did."""
        if has_state and self._rescoring:
            raise NeedsLiveRollout("a reward", what)
        if self._stage is Phase.TEARDOWN or (has_state and self._closed_once):
            raise RuntimeError(f"this rollout's {what} has ended. Save what a group reward needs in `r.info`.")

    def own_task(self, task: asyncio.Task[Any]) -> None:
        """Cancel `task` when the environment's `rollout` returns, or else at the teardown."""
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def own_process(self, process: ChildProcess) -> None:
        """Kill `process` if the activity or the rollout that started it is interrupted."""
        self._processes = [(by, each) for by, each in self._processes if each.returncode is None]
        self._processes.append((_current_activity.get(), process))

    def make_current(self) -> None:
        """Have what starts in this context belong to this rollout."""
        current_scope.set(self)
        current_shared.set(self.shared)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a stage in a task of its own, so that code that swallows a cancel cannot hold up the runner."""
        context = contextvars.copy_context()
        context.run(self.make_current)
        self._runner = asyncio.Task(marked(work), context=context)
        return self._runner

    async def end_rollout(self) -> None:
        """Stop what the environment left running, which could change what the rewards read, and settle the turns."""
        if self._tasks:
            await self.shared.stop(self._tasks)
        self.record_turns()
        for coroutine in self._to_await:
            if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
                coroutine.close()
                if not self.session.stop_condition:  # A budget may have ended it before it got that far.
                    cause = f"{coroutine.__qualname__}() was never awaited. Put `await` before it."
                    self.trace.fail(TraceError(Phase.ROLLOUT, cause, False, "exception"))
        self._to_await.clear()

    def begin_scoring(self) -> None:
        if self._closed_once:
            self._opened = {}
        self._enter(Phase.SCORING)

    def record_turns(self) -> None:
        """Write the model calls to the trace, and fail it for a fault that the environment swallowed."""
        if not self._interrupted:
            self.session.finish()
            self._fail_if_faulty()

    def blame(self, error: BaseException) -> None:
        """Fail the trace for an exception that left the environment's code."""
        if not self._interrupted:
            self._fail_if_faulty()  # What the environment raised next is only a consequence.
            fault = trace_error(error, self._stage, "the rollout")
            if self._refusals and fault.code == "exception":
                stop = self.session.stop_condition or "r.stop()"
                fault.cause += f" (after {stop}, for which send() gave an empty answer; check `r.stopped`)"
            self.trace.fail(fault)

    def expire(self) -> None:
        """Fail the trace for the deadline. It keeps the turns so far, and says what the rollout was waiting for."""
        error = deadline_error(self._stage, [activity.wait() for activity in self._activities])
        error.traceback = None if self._is_doing(Phase.MODEL) else self._format_stacks() or None
        self.session.finish()
        for activity in self._activities:
            activity.charge()
        self.trace.fail(error)
        self.interrupt()

    def describe(self) -> RunningRollout:
        """What the rollout is doing, for `inspect`. It changes nothing."""
        phase = self._job.phases.get(self._member, self._stage)
        rollout = RunningRollout(member=self._member, phase=phase, stack=self._format_stacks())
        self.session.describe(rollout)  # It also knows of an agent's model calls, which are no activities.
        waits = [*(each.wait() for each in self._activities.copy() if each.phase is not Phase.MODEL), *rollout.waits]
        waits.sort(key=lambda wait: -wait.seconds)
        rollout.waits = waits or [Wait(phase, time.monotonic() - self._changed_at)]
        return rollout

    def interrupt(self) -> None:
        """Have the teardown cancel the current stage, and kill the processes that the environment started."""
        self._interrupted = True
        if self._runner and not self._runner.done():
            self.own_task(self._runner)

    def close(self) -> None:
        """Start the teardown, in a task that no cancel of the rollout reaches."""
        self._closed_once, self._runner = True, None
        self._enter(Phase.TEARDOWN)
        stack, self._stack = self._stack, None
        tasks = self._tasks - {asyncio.current_task()}
        if stack or tasks or (self._interrupted and self._processes):
            self._tasks.clear()
            self._teardown = self.shared.teardowns.start(self._tear_down(self._teardown, tasks, stack))
        elif not self._teardown:
            self._opened = {}

    def deliver(self, trace: Trace | None) -> None:
        """After `close`: hand over the final trace, or None after a cancel. The slot is freed after the teardown."""
        if not self._final:
            self._final = True
            self.session.close()
            self._job.report(self._member, trace, freed=self._teardown is None)

    async def wait_closed(self) -> None:
        while self._teardown:
            await asyncio.shield(self._teardown)

    async def _tear_down(
        self, earlier: asyncio.Task[None] | None, tasks: set[asyncio.Task[Any]], stack: AsyncExitStack | None
    ) -> None:
        try:
            await self.shared.stop(tasks)
            if self._interrupted:
                self._kill_processes(None)
            if stack:
                await stack.aclose()
        except Exception:  # The score is settled, and the sweep removes what is left.
            log.exception("cleanup after a rollout failed", job=self._job.id)
        if earlier:
            await earlier
        if self._teardown is asyncio.current_task():
            self._teardown = None
            if self._stage is Phase.TEARDOWN:
                self._opened = {}
            if self._final:
                self._job.report(self._member, None, freed=True)

    def _exits(self) -> AsyncExitStack:
        if self._stack is None:
            self._stack = AsyncExitStack()
        return self._stack

    def _enter(self, stage: Phase) -> None:
        self._stage = stage
        self._publish()

    def _format_stacks(self) -> str:
        """Where the rollout's code waits, and where its other tasks do, such as tool calls that run together."""
        main = format_stack([*awaited_frames(self._runner), *self.shared.threads.frames(self)])
        return "\n".join(filter(None, (main, format_task_stacks(self._tasks - {self._runner}))))

    def _publish(self) -> None:
        self._changed_at = time.monotonic()
        if self._member in self._job.phases:
            busy = self._activities and self._stage is not Phase.TEARDOWN
            self._job.phases[self._member] = self._activities[-1].phase if busy else self._stage

    def _is_doing(self, phase: Phase) -> bool:
        return any(activity.phase is phase for activity in self._activities)

    def _fail_if_faulty(self) -> None:
        of_boxes = (box.failure for box in self._boxes if box.failure)
        if failure := self._failure or next(of_boxes, None) or self.session.failure:
            self.trace.fail(trace_error(failure, self._stage, "the rollout"))

    def _kill_processes(self, activity: "Activity | None") -> None:
        """Kill those that `activity` started, or all. One that the environment keeps as an attribute is shared."""
        kept = list(vars(self.shared.env).values())
        for started_by, process in self._processes:
            running = (process.poll() if isinstance(process, Popen) else process.returncode) is None
            if running and activity in (None, started_by) and not any(process is value for value in kept):
                kill_tree(process.pid)


class Activity:
    """A block in which a rollout waits for the model, a tool, a sandbox, an agent or its rewards.

    It shows as the member's phase, and its time goes to the trace. A time-out or a cancel of the block kills the
    processes that it started.
    """

    __slots__ = ("__weakref__", "_named_at", "_scope", "_since", "_token", "detail", "name", "phase")

    def __init__(self, scope: Scope, phase: Phase, name: str | None, detail: Any) -> None:
        self._scope, self.phase, self.name, self.detail = scope, phase, name, detail

    def __enter__(self) -> Self:
        self._since = self._named_at = time.monotonic()
        self._token = _current_activity.set(self)
        self._scope._activities.append(self)
        self._scope._publish()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        scope = self._scope
        self.charge()
        _current_activity.reset(self._token)
        scope._activities.remove(self)
        scope._publish()
        if isinstance(error, (TimeoutError, asyncio.CancelledError)):
            scope._kill_processes(self)

    def move_on(self, name: str | None) -> None:
        """Charge the time so far to the tool or reward that was running, and go on to the one with this name."""
        now = time.monotonic()
        if self.name and (field := _SPLITS.get(self.phase)) and not self._scope._interrupted:
            split = getattr(self._scope.trace.timings, field)
            split[self.name] = split.get(self.name, 0.0) + now - self._named_at
        self.name, self._named_at = name, now

    def charge(self) -> None:
        """Add the time to the trace, as the block ends or the deadline passes. The session times model calls."""
        if (field := _TIMINGS.get(self.phase)) and not self._scope._interrupted:
            if self.name:
                self.move_on(None)
            timings = self._scope.trace.timings
            setattr(timings, field, getattr(timings, field) + time.monotonic() - self._since)

    def wait(self) -> Wait:
        return Wait(self.phase, time.monotonic() - self._named_at, self.name, self.detail)


class Handle:
    """The base of `Rollout`, by which tools pass a rollout on without importing that class."""

    __slots__ = ("scope", "stop_called")
    scope: Scope  # For rolloutd's own use.
    stop_called: bool  # Likewise: whether `Rollout.stop` has ended the trained chats.


current_shared: contextvars.ContextVar[Shared | None] = contextvars.ContextVar("rolloutd_shared", default=None)
current_scope = WeakContextVar[Scope]("rolloutd_scope")
_current_activity = WeakContextVar[Activity]("rolloutd_activity")


def must_await(method: AsyncT) -> AsyncT:
    """Make a missing `await` an error. Python only warns, and the model would get 0 for a question it never saw."""

    @functools.wraps(method)
    def call(*args: Any, **options: Any) -> Any:
        coroutine = method(*args, **options)
        if (scope := current_scope.get()) and scope.stage is Phase.ROLLOUT:
            scope._to_await.append(coroutine)
        return coroutine

    return cast(AsyncT, call)


def _sandbox_call(operation: str, subject: Any) -> AbstractContextManager[Any]:
    """A call on a sandbox is an activity of its own, unless it is a part of a tool's, a reward's or an agent's."""
    scope = current_scope.get()
    if scope is None or scope.stage is not Phase.ROLLOUT or _current_activity.get():
        return nullcontext()
    return scope.doing(Phase.SANDBOX, operation, os.fspath(subject) if isinstance(subject, os.PathLike) else subject)
