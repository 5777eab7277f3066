"""The `harbor` environment."""

from pathlib import Path

from ....protocol.errors import Failure, SetupError
from ....protocol.wording import suggest
from ....runtimes import Sandbox, SandboxSpec
from ....runtimes.settings import RuntimeSettings
from ...folder_env import FolderEnv
from ...rewards import reward
from ...rollout import Rollout
from .catalog import HarborTask, read_catalog
from .options import HarborOptions
from .plan import TaskPlan
from .trial import Trial

SPARE_SECONDS = 1800  # For copying artifacts and for health checks, beside a verifier's own time.


class Harbor(FolderEnv[HarborTask]):
    """The policy works in a task's sandbox, and the task's tests give the reward."""

    Options = HarborOptions
    options: HarborOptions
    max_turns = 200

    def __init__(self) -> None:
        self.system_prompt = None if self.options.agent else self.options.system_prompt or None
        self.required_secrets = self.options.secrets
        self._plans: dict[str, TaskPlan] = {}

    def read_folder(self, folder: Path | None, runtime: RuntimeSettings) -> list[HarborTask]:
        if folder is None:
            raise SetupError("harbor needs --tasks DIR: a Harbor task's folder, or a folder of them")
        catalog = read_catalog(folder, self.options, runtime)
        self._plans, self.left_out = catalog.plans, catalog.left_out
        verifiers = [step.verifier for plan in catalog.plans.values() for step in plan.steps]
        longest = max(each.timeout + sum(hook.timeout_sec for hook in each.hooks) for each in verifiers)
        self.reward_timeout = 2 * (longest + SPARE_SECONDS)  # Tests that give no verdict run a second time.
        return catalog.tasks

    def all_specs(self, task: HarborTask) -> list[SandboxSpec]:
        return self._plan(task).specs

    def audit_variants(self, task: HarborTask) -> tuple[HarborTask, HarborTask | None]:
        has_solution = all(step.solution for step in self._plan(task).steps)
        return task.acted_by("nobody"), task.acted_by("solution") if has_solution else None

    async def rollout(self, task: HarborTask, r: Rollout) -> None:
        await (await self._trial(task, r)).play()

    @reward
    async def verifier(self, task: HarborTask, r: Rollout, box: Sandbox) -> float:  # `box` makes `rescore` refuse.
        return await (await self._trial(task, r)).finish()

    async def _trial(self, task: HarborTask, r: Rollout) -> Trial:
        async def make() -> Trial:
            return Trial(task, self._plan(task), self.options, r)

        return await r.scope.once(self, make)

    def _plan(self, task: HarborTask) -> TaskPlan:
        if task.name not in self._plans:
            raise Failure(f"no task named {task.name!r} is loaded.{suggest(task.name, self._plans)}")
        return self._plans[task.name]
