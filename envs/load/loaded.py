"""An environment that has loaded: the task and the budgets that each request gets from it."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from ...protocol.errors import BadRequest
from ...protocol.messages import Budgets, EnvInfo
from ...runtimes import SandboxSpec
from ..env import Env, Task
from ..rewards import Scorer
from ..tasks.maker import BadRow, TaskMaker
from .settings import BUDGET_NAMES, EnvSettings


@dataclass(slots=True)
class LoadedEnv:
    env: Env[Any]
    info: EnvInfo
    settings: EnvSettings
    tasks: list[Task]
    maker: TaskMaker
    scorers: list[Scorer]
    modules: frozenset[str]  # The names of those that hold the environment's own code.
    reward_timeout: float
    default_budgets: Budgets
    _copied_from: set[str] | None = None

    def task(self, idx: int | None, fields: dict[str, Any] | None = None) -> Task:
        """The task that a request names by index, or gives in full."""
        if idx is not None:
            if 0 <= idx < len(self.tasks):
                return self.tasks[idx]
            fix = (
                f"Use 0 to {len(self.tasks) - 1}." if self.tasks else "Start it with --tasks, or send a task's fields."
            )
            raise BadRequest(f"there is no task {idx}: {self.info.name} has {len(self.tasks)} tasks. {fix}")
        if fields is None:
            raise BadRequest("the request has neither a task's index nor its fields")
        try:
            task = self.maker.make(fields, mapped=False)
        except BadRow as error:
            raise BadRequest(f"the task does not fit {self.info.name}: {error}") from None
        if (named := _host_paths([task])) and (foreign := named - self._own_host_paths()):
            raise BadRequest(
                f"a task in a request cannot copy or build from the daemon's {min(foreign)!r:.200}. "
                "Put the task in the daemon's --tasks."
            )
        return task

    def _own_host_paths(self) -> set[str]:
        if self._copied_from is None:
            self._copied_from = _host_paths(self.tasks)
        return self._copied_from

    def task_fields(self, idx: int) -> dict[str, Any]:
        task = self.task(idx)
        try:
            return task.model_dump(mode="json", by_alias=True)
        except ValueError:  # Lone surrogates and raw bytes, which the wire can carry.
            return task.model_dump(by_alias=True)

    def budgets(self, requested: Budgets | None) -> Budgets:
        """A request overrides the environment's values, but cannot exceed the operator's."""
        if requested is None:
            return self.default_budgets
        limits = {}
        for name in BUDGET_NAMES:
            asked, cap = getattr(requested, name), getattr(self.settings, name)
            limits[name] = getattr(self.default_budgets, name) if asked is None else min(asked, cap or asked)
        return Budgets(**limits)


def _host_paths(tasks: list[Task]) -> set[str]:
    """The files and folders of the host that the specs in these tasks build or copy from."""
    paths: set[str] = set()
    values: list[Any] = [*tasks]
    while values:
        if type(value := values.pop()) is str:
            continue
        if isinstance(value, SandboxSpec):
            paths.update(filter(None, [value.dockerfile, value.context, *value.copies]))
        elif isinstance(value, BaseModel):
            values += [*vars(value).values(), value.model_extra]
        elif isinstance(value, (dict, list, tuple)):
            values += value.values() if isinstance(value, dict) else value
    return paths
