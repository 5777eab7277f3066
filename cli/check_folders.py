"""Runs each task folder's solution and an empty attempt, to find the tasks that do not score 1 and 0."""

import asyncio
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..envs.env import Task
from ..envs.folder_env import FolderEnv
from ..envs.load.loaded import LoadedEnv
from ..envs.run.runner import Runner
from ..inference.engine import TOY
from ..protocol.errors import SetupError
from ..protocol.job import Job
from ..protocol.messages import ModelSpec, RunRequest
from ..protocol.trace import Trace
from ..protocol.wording import clip
from .eval_report import say

TOLERANCE = 1e-9  # A weighted sum may miss 1 by a rounding.


@dataclass
class FolderAudit:
    loaded: LoadedEnv
    env: FolderEnv[Any]
    timeout: float | None
    at_once: int | None
    tried: int = 0
    unsolved: list[str] = field(default_factory=list)  # The tasks that have no solution.
    faults: dict[str, list[str]] = field(default_factory=dict)  # By a task's name.

    async def run(self, runner: Runner, indexes: Sequence[int]) -> None:
        pending = iter([self.loaded.task(index) for index in indexes])
        with tqdm(total=len(indexes), unit="task", leave=False, disable=None) as progress:

            async def work() -> None:
                for task in pending:
                    await self._try_task(runner, task)
                    progress.update()

            await asyncio.gather(*(work() for _ in range(self.at_once or len(os.sched_getaffinity(0)))))

    async def _try_task(self, runner: Runner, task: Any) -> None:
        empty, solved = self.env.audit_variants(task)
        if solved is None:
            self.unsolved.append(task.name)
        for label, variant, wanted in [("the solution", solved, 1), ("an empty attempt", empty, 0)]:
            if variant is not None:
                trace = await self._play(runner, variant)
                if trace.reward is None or abs(trace.reward - wanted) > TOLERANCE:
                    self.faults.setdefault(task.name, []).append(f"{label} {_describe(trace)}")
        self.tried += 1

    async def _play(self, runner: Runner, task: Task) -> Trace:
        index = len(self.loaded.tasks)
        self.loaded.tasks.append(task)
        deadline = self.timeout and asyncio.get_running_loop().time() + self.timeout
        return (await runner.run(Job(f"audit-{index}", RunRequest(ModelSpec(TOY)), index, 1, True, deadline)))[0]

    def report(self, save_to: Path | None, limit: int) -> bool:
        """Returns whether any task is bad, or cannot run."""
        if self.tried:
            say(f"\nRan the solution and an empty attempt on {self.tried} of {self.loaded.info.num_tasks} tasks.")
            good = self.tried - len({*self.faults, *self.unsolved})
            say(f"Tasks that score 1 and 0: {good} of {self.tried}." + " These do not:" * bool(self.faults))
        for name, faults in sorted(self.faults.items()):
            for fault in faults:
                say(f"  {name}: " + clip(fault, limit).replace("\n", "\n      "))
        if self.unsolved:
            say(f"Only the empty attempt ran on those without a solution: {', '.join(sorted(self.unsolved))}")
        if self.env.left_out:
            say("These cannot run here, and every run leaves them out:")
        for name, cause in self.env.left_out.items():
            say(f"  {name}: {cause}")
        if save_to:
            try:
                save_to.write_text("".join(f"{name}\n" for name in sorted(self.faults)), "utf-8")
            except OSError as error:
                raise SetupError(f"--save-bad {save_to}: {error.strerror}") from None
        if self.faults:
            option = f"exclude_from={save_to}" if save_to else f"exclude={','.join(sorted(self.faults))}"
            say(f"To run without the tasks that do not score 1 and 0, add: --option {shlex.quote(option)}")
        return bool(self.faults or self.env.left_out)


def _describe(trace: Trace) -> str:
    if trace.error:
        return f"failed in {trace.error.phase}: {trace.error.cause}"
    notes = "".join(f"\n{name}: {note}" for name, note in trace.info.items() if name != "task")
    return f"scored {trace.reward:g}{notes}"
