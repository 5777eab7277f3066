"""What a worker and a rollout own. Agents and tool servers build on this; environments use `Rollout`."""

from __future__ import annotations

import asyncio
import contextvars
import functools
from collections.abc import Callable, Coroutine, Hashable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

import structlog

from ...protocol.errors import Failure
from ...protocol.wording import describe
from .faults import BudgetSpent
from .threads import Threads

if TYPE_CHECKING:
    from ...inference.engine import Inference
    from ...inference.session import Session
    from ...protocol.job import Job
    from ...runtimes import Sandbox
    from ...runtimes.manager import Sandboxes
    from ...runtimes.owner import Owner
    from ..env import Env

log = structlog.get_logger()

CANCEL_GRACE = (2.0, 1.0)  # Seconds to wait after the first cancel, and after the second.


class Closeable(Protocol):
    async def aclose(self) -> None: ...


ServiceT = TypeVar("ServiceT", bound=Closeable)
AsyncT = TypeVar("AsyncT", bound=Callable[..., Coroutine[Any, Any, Any]])


@dataclass(slots=True)
class Worker:
    """What the rollouts of one worker share."""

    env: Env[Any]
    inference: Inference
    sandboxes: Sandboxes
    owner: Owner
    threads: Threads
    source_files: frozenset[str]  # A task that runs code from these belongs to the rollout that started it.
    stuck: set[asyncio.Task[Any]] = field(default_factory=set)  # Tasks that ignored cancellation.
    services: dict[Hashable, Any] = field(default_factory=dict)

    def shared(self, key: Hashable, make: Callable[[], ServiceT]) -> ServiceT:
        """The worker's one service for `key`, made on first use and closed when the worker stops."""
        if key not in self.services:
            self.services[key] = contextvars.Context().run(make)  # What it starts is no rollout's.
        return self.services[key]

    async def stop(self, tasks: set[asyncio.Task[Any]]) -> None:
        """Cancel tasks and wait for them, but not forever."""
        try:
            for grace in CANCEL_GRACE:
                if tasks := {task for task in tasks if task.cancel()}:
                    await asyncio.wait(tasks, timeout=grace)
        except asyncio.CancelledError:  # Finish without the caller, or a stubborn task would go unnoticed.
            asyncio.get_running_loop().call_later(sum(CANCEL_GRACE), self._note_stuck, tasks)
            raise
        self._note_stuck(tasks)

    def _note_stuck(self, tasks: set[asyncio.Task[Any]]) -> None:
        for task in tasks:
            if task.cancel():
                self.stuck.add(task)
                task.add_done_callback(self.stuck.discard)


class Scope:
    """What one rollout owns. All of it is released after the rollout's rewards have run."""

    __slots__ = (
        "_held",
        "_stack",
        "boxes",
        "calls",
        "failure",
        "job",
        "opened",
        "phase",
        "refusals",
        "rescoring",
        "session",
        "stopping",
        "tasks",
        "to_await",
        "used_model",
        "worker",
    )

    def __init__(self, worker: Worker, job: Job, session: Session) -> None:
        self.worker = worker
        self.job = job
        self.session = session
        self.phase = "rollout"  # Then "scoring", then "done".
        self.stopping = False  # The runner has cancelled it. Any other CancelledError is the environment's own.
        self.rescoring = False
        self.failure: Failure | None = None  # Fails the rollout, even if the environment caught it.
        self.calls = 0  # Model calls in flight.
        self.refusals = 0
        self.to_await: list[Coroutine[Any, Any, Any]] = []  # See `must_await`.
        self.used_model = False  # Since the session last wrote to the trace.
        self.boxes: list[Sandbox] = []  # Open now, oldest first.
        self.opened: dict[Hashable, Any] = {}  # Per-rollout values of toolsets and the like.
        self.tasks: set[asyncio.Task[Any]] = set()
        self._held: list[Sandbox] = []  # Those that have closed too.
        self._stack: AsyncExitStack | None = None

    @property
    def stack(self) -> AsyncExitStack:
        """Closed after the rewards, also when the rollout fails or is cancelled."""
        if self._stack is None:
            self._stack = AsyncExitStack()
        return self._stack

    def hold(self, box: Sandbox, stack: AsyncExitStack) -> None:
        """Count `box` as open until `stack` closes. Its faults count for as long as the rollout lasts."""
        self._held.append(box)
        self.boxes.append(box)
        stack.callback(self.boxes.remove, box)

    def fault(self) -> Failure | None:
        """A fault of the infrastructure. It fails the rollout, even if the environment caught it and went on."""
        for box in self._held:
            self.failure = self.failure or box.failure
        return self.failure or self.session.failure

    async def stop_tasks(self) -> None:
        if self.tasks:
            await self.worker.stop(set(self.tasks))

    async def aclose(self) -> None:
        self.phase = "done"
        try:
            await self.stop_tasks()
        finally:
            stack, self._stack = self._stack, None
            try:
                if stack is not None:
                    await stack.aclose()
            except Exception:  # The score is settled, and the sweep removes what is left.
                log.exception("cleanup after a rollout failed", job=self.job.id)
            self.opened.clear()


current_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("rolloutd_scope", default=None)


def must_await(method: AsyncT) -> AsyncT:
    """Python only warns of a missing `await`, and the model would get 0 for a question that it never saw."""

    @functools.wraps(method)
    def call(*args: Any, **options: Any) -> Any:
        coroutine = method(*args, **options)
        if (scope := current_scope.get()) and scope.phase == "rollout":
            scope.to_await.append(coroutine)
        return coroutine

    return cast(AsyncT, call)


class TaskAdopter:
    """A task factory that ties the tasks which an environment starts to their rollout.

    Libraries also start tasks from within a rollout, for pooled connections and teardowns, and those must outlive it.
    So only a task that runs the environment's own code is adopted.
    """

    def __init__(self, previous: Callable[..., Any] | None) -> None:
        self.previous = previous

    @classmethod
    def install(cls) -> None:
        loop = asyncio.get_running_loop()
        if not isinstance(previous := loop.get_task_factory(), cls):
            loop.set_task_factory(cls(previous))

    def __call__(self, loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> asyncio.Task[Any]:
        context = options.get("context")
        scope = current_scope.get() if context is None else context.get(current_scope)
        code = getattr(coro, "cr_code", None)
        if scope is None or code is None or code.co_filename not in scope.worker.source_files:
            return self._create(loop, coro, options)
        task = self._create(loop, _contain_exit(coro, scope), options)
        scope.tasks.add(task)

        def forget(task: asyncio.Task[Any]) -> None:
            scope.tasks.discard(task)
            coro.close()  # It never began, if the task was cancelled at once.

        task.add_done_callback(forget)
        return task

    def _create(self, loop: asyncio.AbstractEventLoop, coro: Any, options: dict[str, Any]) -> asyncio.Task[Any]:
        if options.get("eager_start") is None:  # uvloop passes it on Pythons whose Task does not take it.
            options.pop("eager_start", None)
        if self.previous:
            return self.previous(loop, coro, **options)
        return asyncio.Task(coro, loop=loop, **options)


async def _contain_exit(coro: Coroutine[Any, Any, Any], scope: Scope) -> Any:
    """asyncio stops the whole loop when these two leave a task."""
    try:
        return await coro
    except (SystemExit, KeyboardInterrupt) as error:
        phase = "rollout" if scope.phase == "rollout" else "scoring"
        failure = Failure(f"{coro.__qualname__} raised {describe(error)}", phase=phase, code="exception")
        scope.failure = scope.failure or failure
        raise failure from error
    except BudgetSpent:
        if task := asyncio.current_task():  # Nothing is wrong if nobody awaits this task.
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        raise
