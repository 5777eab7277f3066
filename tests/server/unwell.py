"""An environment whose rollouts wait at a gate, or are hard on their worker."""

import asyncio
import contextlib
import os
import resource
import threading

from rolloutd.envs import Env, Task, reward

hoard = []


class Ailment(Task):
    prompt: str = "hello"
    starts: str | None = None  # A file that gets a line for each start.
    gate: str | None = None  # A straggler, or else the reward, waits until this file exists.
    then: str | None = None


class Unwell(Env[Ailment]):
    async def rollout(self, task, r):
        if task.starts:
            with open(task.starts, "a") as starts:
                starts.write(f"{os.getpid()}\n")
        if task.then == "use every descriptor":
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
            with contextlib.suppress(OSError):
                while True:
                    hoard.append(os.open(os.devnull, os.O_RDONLY))
        while task.then == "straggle" and not os.path.exists(task.gate):
            await asyncio.sleep(0.02)

    @reward
    async def done(self, task):
        while task.gate and not os.path.exists(task.gate):
            await asyncio.sleep(0.02)
        while hoard:
            os.close(hoard.pop())
        return 1.0


class Hanging(Unwell):
    reward_timeout = 0.3

    @reward
    def hangs(self, task):
        if task.then == "hang":
            threading.Event().wait()
        return 0.0
