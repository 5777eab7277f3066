"""An environment whose rollouts get stuck where their task says, until a file appears."""

import asyncio
import os
import re
import time

from rolloutd.envs import Env, Task, reward


class Trap(Task):
    prompt: str = "hello"
    gate: str = "/"
    where: str = ""
    member: int | None = None  # The only one that gets stuck.


class Stuck(Env[Trap]):
    required_secrets = ("STUCK_TOKEN",)

    def tasks(self):
        return [Trap()]

    async def rollout(self, task, r):
        trapped = task.member is None or r.trace.id.endswith(f"-{task.member}")

        def search(query: str) -> str:
            """Look something up."""
            while trapped and task.where == "tool" and not os.path.exists(task.gate):
                time.sleep(0.02)
            time.sleep(0.05)
            return os.environ["STUCK_TOKEN"]

        if task.where == "sandbox":
            async with r.sandbox() as box:
                await box.run(task.prompt)
            return
        await r.chat(tools=[search]).send(task.prompt)
        while task.where == "code" and not os.path.exists(task.gate):
            await asyncio.sleep(0.02)
        while task.where == "loop" and not os.path.exists(task.gate):
            time.sleep(0.02)  # blocks the loop

    @reward
    def quick(self, task):
        if task.where == "regex":
            re.match(r"(a+)+$", "a" * 60 + "b")
        return 1.0

    @reward(weight=0.5)
    async def slow(self, task):
        while task.where == "reward" and not os.path.exists(task.gate):
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.05)
        return 0.5
