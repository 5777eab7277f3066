"""Ties the tasks and processes that an environment starts to the rollout in whose context it starts them.

Libraries also start both from within a rollout, for pooled connections and helpers, and those must outlive it. So
only what the environment's own modules start is adopted.
"""

import asyncio
import functools
import subprocess
import sys
import traceback
from collections.abc import Callable, Coroutine
from typing import Any

from ...protocol.wording import describe
from .faults import BudgetSpent
from .scope import Scope, current_scope


def install_adoption() -> None:
    """Call once on each event loop that runs rollouts."""
    loop = asyncio.get_running_loop()
    if not isinstance(previous := loop.get_task_factory(), _TaskFactory):
        loop.set_task_factory(_TaskFactory(previous))
    _adopt_instances(subprocess.Popen)
    _adopt_instances(asyncio.subprocess.Process)


class _TaskFactory:
    def __init__(self, previous: Callable[..., Any] | None) -> None:
        self._previous = previous

    def __call__(self, loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> asyncio.Task[Any]:
        scope = current_scope.get(options.get("context"))
        frame = scope and getattr(coro, "cr_frame", None)
        if not (scope and frame and frame.f_globals.get("__name__") in scope.shared.env_modules):
            return self._create(loop, coro, options)
        task = self._create(loop, _contain_exit(coro, scope), options)
        task.add_done_callback(lambda _: coro.close())  # It never began, if the task was cancelled at once.
        scope.own_task(task)
        return task

    def _create(self, loop: asyncio.AbstractEventLoop, coro: Any, options: dict[str, Any]) -> asyncio.Task[Any]:
        if options.get("eager_start") is None:  # uvloop passes it on Pythons whose Task does not take it.
            options.pop("eager_start", None)
        return self._previous(loop, coro, **options) if self._previous else asyncio.Task(coro, loop=loop, **options)


async def _contain_exit(coro: Coroutine[Any, Any, Any], scope: Scope) -> Any:
    """Turn SystemExit and KeyboardInterrupt into a failure. asyncio stops the whole loop when they leave a task."""
    try:
        return await coro
    except (SystemExit, KeyboardInterrupt) as error:
        raise scope.fail(scope.bug(f"{coro.__qualname__} raised {describe(error)}")) from error
    except BudgetSpent:
        if task := asyncio.current_task():  # Nothing is wrong if nobody awaits this task.
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        raise


@functools.cache
def _adopt_instances(process_class: Any) -> None:
    """Wrap the constructor of a class of process handles. Python has no hook that gives a new process's id."""
    construct = process_class.__init__

    @functools.wraps(construct)
    def construct_and_adopt(process: Any, *args: Any, **options: Any) -> None:
        construct(process, *args, **options)
        if scope := current_scope.get():
            callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe(1)))
            starter = next((name for name in callers if name.partition(".")[0] not in sys.stdlib_module_names), None)
            if starter is None or starter in scope.shared.env_modules:  # None under asyncio.to_thread(subprocess.run).
                scope.own_process(process)

    process_class.__init__ = construct_and_adopt
