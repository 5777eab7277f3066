"""Opens a sandbox, waits for a gate, and only then reads back what it left there."""

import asyncio
import os

from rolloutd.envs import Env, SandboxSpec, Task, reward

VERSION = 1.0


class Errand(Task):
    prompt: str = "hello"
    gate: str = "/"
    command: str = "cat note"


class Held(Env[Errand]):
    sandbox = SandboxSpec()

    async def rollout(self, task, r):
        async with r.sandbox() as box:
            await box.write("note", task.prompt)
            while not os.path.exists(task.gate):
                await asyncio.sleep(0.05)
            result = await box.run(task.command, timeout=120)
        r.info["output"] = result.stdout + result.stderr

    @reward
    async def version(self, task, trace):
        return VERSION
