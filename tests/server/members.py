"""Environments in which each member of a group plays the part that the task gives it."""

import asyncio
import os
import time
from pathlib import Path

from rolloutd.envs import Env, SandboxSpec, Task, group_reward, reward


class Play(Task):
    prompt: str = "hello"
    folder: Path  # Holds the gates `go` and `tidy`, and `starts`, which gets a line for each start.
    parts: list[str]


async def passing(gate):
    while not gate.exists():
        await asyncio.sleep(0.02)


class Members(Env[Play]):
    async def rollout(self, task, r):
        member = int(r.trace.id.rpartition("-")[2])
        part = r.info["part"] = task.parts[member]
        go, tidy = task.folder / "go", task.folder / "tidy"
        with (task.folder / "starts").open("a") as starts:
            starts.write(f"{member} {os.getpid()}\n")

        async def wait() -> str:
            """Wait for the gate."""
            await passing(go)
            return "open"

        await r.chat(tools=[wait] if part == "waits in a tool" else []).send(part)
        match part:
            case "waits":
                await passing(go)
            case "waits, then tidies slowly":
                try:
                    await passing(go)
                finally:
                    await passing(tidy)
            case "waits, then blocks the loop":
                try:
                    await passing(go)
                finally:
                    while not tidy.exists():
                        time.sleep(0.02)
            case "waits in a slow sandbox":
                async with r.sandbox(SandboxSpec(labels={"gate": str(tidy)})):
                    await passing(go)
            case "keeps a slow sandbox":
                async with r.sandbox(SandboxSpec(labels={"gate": str(tidy)}), keep=True):
                    pass

    @reward
    async def done(self, task, trace):
        if trace.info["part"] == "waits in a reward":
            await passing(task.folder / "go")
        return 1.0


class Ranked(Members):
    @group_reward
    async def peers(self, traces):
        return [len(traces)] * len(traces)


class Once(Members):
    repeatable = False
