"""An environment that does what its task says, and needs no model."""

import asyncio
import contextvars
import ctypes
import os
import random
import subprocess
import time
import weakref
from pathlib import Path

from rolloutd.envs import Env, Limit, Task, reward

VERSION = 1.0
hoard = []
knots, sessions = weakref.WeakSet(), weakref.WeakSet()


class Knot:
    def __init__(self):
        self.strands = [[self] for _ in range(1000)]


async def limited():
    async with Limit("service", concurrency=1):
        return True


class Act(Task):
    prompt: str = "hello"
    starts: str | None = None  # A file that gets a line for each start.
    gate: str | None = None  # Wait until this file exists.
    then: str | None = None
    size: int = 0


class Puppet(Env[Act]):
    def tasks(self):
        return [Act(prompt=f"task {index}") for index in range(3)]

    async def setup(self):
        if os.path.exists(os.environ.get("PUPPET_BROKEN", "")):
            raise RuntimeError("the licence server is down")

    async def rollout(self, task, r):
        r.info.update(pid=os.getpid(), random=random.random(), padding="x" * task.size)
        if task.then == "daemonize":
            subprocess.run(["env", "-i", "setsid", "-f", "sleep", "1000"], check=True)
        if task.starts:
            with open(task.starts, "a") as starts:
                starts.write(f"{os.getpid()}\n")
        while task.gate and not os.path.exists(task.gate):
            await asyncio.sleep(0.02)
        match task.then:
            case "segfault":
                ctypes.string_at(0)
            case "stall once" if len(Path(task.starts).read_text().split()) == 1:
                time.sleep(1000)
            case "swell":
                hoard.append(b"x" * 200 * 2**20)
            case "leave a cycle":
                knots.add(Knot())
                r.info["knots"] = len(knots)
            case "keep the context":
                hoard.append(contextvars.copy_context())
            case "use a limit in the kept context":
                r.info["limited"] = await asyncio.Task(limited(), context=hoard.pop())
            case "count sessions":
                r.info["sessions"] = len(sessions)
            case "chat":
                sessions.add(r.scope.session)
                await r.chat().send(task.prompt)
            case "odd values":
                import numpy

                r.info.update(big=2**100, scalar=numpy.float32(0.5))
            case "one unencodable" if r.trace.id.endswith("-0"):
                r.info["lock"] = object()
            case "one mistyped" if r.trace.id.endswith("-0"):
                r.info[3] = "a number as a key"
            case "one mistyped":
                r.info["text"] = "\ud800"
            case "print":
                print("a line from the environment")

    @reward
    async def version(self, task, trace):
        return VERSION
