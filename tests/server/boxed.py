"""An environment whose rollouts count the sandboxes that are open beside their own."""

import asyncio
import os
from pathlib import Path

from rolloutd.envs import Env, Task, reward


class Stay(Task):
    prompt: str = "hello"
    folder: Path  # Holds the gate `go`, and a file for each rollout that has asked for a sandbox or is in one.
    keep: bool = False
    second: bool = False  # A task of the rollout's opens a kept sandbox, and the reward then opens another.


class Boxed(Env[Stay]):
    async def rollout(self, task, r):
        await asyncio.create_task(self.stay(task, r))

    async def stay(self, task, r):
        name = f"{os.getpid()}.{r.trace.id}"
        (task.folder / f"{name}.asked").touch()
        async with r.sandbox(keep=task.keep):
            (inside := task.folder / f"{name}.inside").touch()
            r.info.update(pid=os.getpid(), open=len(list(task.folder.glob("*.inside"))))
            while not (task.folder / "go").exists():
                await asyncio.sleep(0.02)
            inside.unlink()

    @reward
    async def done(self, task, r):
        if task.second:
            async with r.sandbox():
                pass
        return 1.0
