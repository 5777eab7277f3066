"""An environment whose tasks say what each member scores, and how long it takes."""

import asyncio
from pathlib import Path

from pydantic import BaseModel

from rolloutd.envs import Env, Failure, Task, reward


class Ticket(Task):
    prompt: str = "hello"
    rewards: list[float | dict[str | int, float] | None] = [0.0, 1.0]  # By member, in turn. None fails it.
    chats: list[str | None] = [None]  # Who takes each turn.
    fresh: bool = False  # Each turn in a new conversation, and so in a new row.
    gate: Path | None = None  # After its turns, it waits until this file exists.
    fails_until: Path | None = None  # It fails, and makes this file, if the file is missing.


class Lottery(Env[Ticket]):
    class Options(BaseModel):
        count: int = 10
        seconds: float = 0.0

    def tasks(self):
        return [Ticket(prompt=f"task {index}") for index in range(self.options.count)]

    async def rollout(self, task, r):
        chats = {name: r.chat(name=name) for name in sorted(set(task.chats), key=str)}
        for turn, name in enumerate(task.chats):
            await (r.chat(name=name) if task.fresh else chats[name]).send(f"{task.prompt} {turn}")
        await asyncio.sleep(self.options.seconds)
        while task.gate and not task.gate.exists():
            await asyncio.sleep(0.01)
        if task.fails_until and not task.fails_until.exists():
            task.fails_until.touch()
            raise Failure("not yet")

    @reward
    async def dealt(self, task, trace):
        result = task.rewards[int(trace.id.rpartition("-")[2]) % len(task.rewards)]
        if result is None:
            raise Failure("dealt a failure")
        return result
