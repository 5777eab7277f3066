"""An environment that starts processes in every usual way, and never ends them."""

import asyncio
import subprocess
import time
from pathlib import Path

from rolloutd.envs import Env, Task, reward

SLEEP = ["sleep", "1000"]


class Job(Task):
    prompt: str = "hello"
    folder: Path  # Gets a file for each process, which holds its pid, and then the file `started`.
    where: str


async def passing(gate):
    while not gate.exists():
        await asyncio.sleep(0.02)


async def start_and_wait(folder):
    def shell(name):
        return f"sleep 1000 & echo $! > '{folder}/{name}.new'; mv '{folder}/{name}.new' '{folder}/{name}.pid'; wait"

    children = {
        "asyncio": await asyncio.create_subprocess_exec(*SLEEP),
        "asyncio shell": await asyncio.create_subprocess_shell(shell("asyncio grandchild")),
        "Popen": subprocess.Popen(SLEEP),
        "Popen shell": subprocess.Popen(shell("Popen grandchild"), shell=True),
        "Popen in a new session": subprocess.Popen(SLEEP, start_new_session=True),
    }
    for name, child in children.items():
        (folder / f"{name}.pid").write_text(str(child.pid))
    while len(list(folder.glob("*grandchild.pid"))) < 2:
        time.sleep(0.005)  # Blocks, so that no time limit comes between.
    (folder / "started").touch()
    await children["asyncio"].wait()


class Spawner(Env[Job]):
    reward_timeout = tool_timeout = 1

    async def setup(self):
        self.services = [subprocess.Popen(SLEEP), await asyncio.create_subprocess_exec(*SLEEP)]

    async def rollout(self, task, r):
        async def build() -> str:
            """Run the build."""
            await start_and_wait(task.folder)

        r.info["services"] = [service.pid for service in self.services]
        match task.where:
            case "rollout":
                await start_and_wait(task.folder)
            case "tool":
                await r.chat(tools=[build]).send(task.prompt)
                await passing(task.folder / "go")

    @reward
    async def done(self, task):
        if task.where == "reward":
            await start_and_wait(task.folder)
        return 1.0
