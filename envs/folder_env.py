"""The base of a built-in environment whose tasks are folders, with their own sandboxes and solutions."""

from abc import ABC, abstractmethod
from pathlib import Path

from ..runtimes import SandboxSpec
from ..runtimes.settings import RuntimeSettings
from .env import Env, TaskT


class FolderEnv(Env[TaskT], ABC):
    """The loader, `check` and `prepare` call these methods. Its tasks have a `name`."""

    left_out: dict[str, str]  # From the name of each task that the runtime cannot run to the cause.

    @abstractmethod
    def read_folder(self, folder: Path | None, runtime: RuntimeSettings) -> list[TaskT]:
        """The tasks of `--tasks` that this runtime can run."""

    @abstractmethod
    def all_specs(self, task: TaskT) -> list[SandboxSpec]:
        """All that a rollout of `task` may open."""

    @abstractmethod
    def audit_variants(self, task: TaskT) -> tuple[TaskT, TaskT | None]:
        """Copies of `task` whose rollouts call no model: one does nothing, and one runs the solution, if it has one."""
