"""What the rollouts of one worker share."""

import asyncio
import contextvars
import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ...inference.engine import Inference
from ...runtimes import SandboxSpec
from ...runtimes.manager import Sandboxes
from ...runtimes.owner import Owner
from ...system.tasks import BackgroundTasks
from .threads import Threads

CANCEL_GRACE = (2.0, 1.0)  # Seconds to wait after the first cancel, and after the second.


class Defaults(Protocol):
    """The attributes of an `Env` that apply within a rollout."""

    system_prompt: str | None
    tool_timeout: float | None
    keep_sandbox: bool

    def sandbox_for(self, task: Any) -> SandboxSpec | None: ...


@functools.cache
def folder_of(env: type) -> Path:
    """Where a spec's relative paths start: at the environment's file, or for a built-in one, in the current folder."""
    file = getattr(sys.modules.get(env.__module__), "__file__", None)
    return Path(file).absolute().parent if file and not env.__module__.startswith("rolloutd.") else Path.cwd()


class Service(Protocol):
    async def aclose(self) -> None: ...


ServiceT = TypeVar("ServiceT", bound=Service)


@dataclass(slots=True)
class Shared:
    env: Defaults
    env_modules: frozenset[str]  # The names of the modules that hold the environment's own code.
    inference: Inference
    sandboxes: Sandboxes
    owner: Owner
    threads: Threads
    teardowns: BackgroundTasks = field(default_factory=BackgroundTasks)
    stuck: BackgroundTasks = field(default_factory=BackgroundTasks)  # Tasks that ignored cancellation.
    _services: dict[Hashable, Any] = field(default_factory=dict)

    def service(
        self, key: Hashable, make: Callable[[], ServiceT], usable: Callable[[ServiceT], bool] = lambda _: True
    ) -> ServiceT:
        """The worker's one service for `key`. It is made on first use, and again if it is no longer usable."""
        if key in self._services and not usable(self._services[key]):
            self.teardowns.start(self._services.pop(key).aclose())
        if key not in self._services:
            self._services[key] = contextvars.Context().run(make)  # What it starts belongs to no rollout.
        return self._services[key]

    async def stop(self, tasks: Iterable[asyncio.Task[Any]]) -> None:
        """Cancel tasks and wait for them, for a bounded time. Those that go on are noted as stuck."""
        for grace in CANCEL_GRACE:
            if tasks := [task for task in tasks if task.cancel()]:
                await asyncio.wait(tasks, timeout=grace)
        for task in tasks:
            if task.cancel():
                self.stuck.add(task)

    async def aclose(self) -> None:
        await self.teardowns.wait()
        while self._services:
            self.teardowns.start(self._services.popitem()[1].aclose())
        await self.teardowns.wait()
