"""An environment whose task says how and where it ends its worker. Other rollouts wait for a file."""

import asyncio
import ctypes
import os
import signal
import subprocess
import time

from rolloutd.envs import Env, Task, reward


def die(how):
    match how:
        case "exit":
            os._exit(0)
        case "segfault":
            ctypes.string_at(0)
        case "sigkill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "stall":
            time.sleep(1000)
        case "killed by a child":
            subprocess.Popen(["sh", "-c", "sleep 0.1; kill -9 $PPID"])


class Fate(Task):
    prompt: str = "hello"
    starts: str
    gate: str | None = None
    how: str | None = None
    where: str = "rollout"


class Deadly(Env[Fate]):
    def tasks(self):
        return [Fate(starts=os.devnull)]

    async def rollout(self, task, r):
        with open(task.starts, "a") as starts:
            starts.write(f"{os.getpid()}\n")
        if task.where == "rollout":
            die(task.how)
            while task.gate and not os.path.exists(task.gate):
                await asyncio.sleep(0.2)
        elif task.where == "task":
            await asyncio.create_task(self._die(task.how))
        elif task.where == "to_thread":
            await asyncio.to_thread(die, task.how)

    async def _die(self, how):
        await asyncio.sleep(0)
        die(how)

    @reward
    def plain(self, task, trace):
        if task.where == "reward":
            die(task.how)
            while task.gate and not os.path.exists(task.gate):
                time.sleep(0.2)
        return 1.0
