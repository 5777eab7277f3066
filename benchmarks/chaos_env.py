"""The chaos run's environment. Each task has its own right reward, so a reply that reaches the wrong caller shows."""

import ctypes
import subprocess

from rolloutd.envs import Env, Rollout, Task, reward
from rolloutd.protocol import Trace


class Numbered(Task):
    turns: int = 1
    deadly: bool = False
    strays: bool = False


class Chaos(Env[Numbered]):
    async def rollout(self, task: Numbered, r: Rollout) -> None:
        if task.deadly:
            ctypes.string_at(0)
        if task.strays:
            subprocess.run(["setsid", "-f", "sleep", "1000"], check=True)
        chat = r.chat()
        for _ in range(task.turns):
            await chat.send(task.prompt)

    @reward
    def echoed(self, task: Numbered, trace: Trace) -> float:
        return float(trace.completion) * len(trace.turns)
