"""The long work, written for rolloutd. The release runs it too."""

import itertools
import os
import sys
from pathlib import Path

from long_work import passage

from rolloutd.envs import Env, Rollout, Task, reward
from rolloutd.protocol import Trace


class Errand(Task):
    turns: int
    tools: bool
    agent: bool


class Errands(Env[Errand]):
    async def rollout(self, task: Errand, r: Rollout) -> None:
        numbers = itertools.count()

        async def look() -> str:
            """Look."""
            return passage(next(numbers))

        if task.agent:
            await r.run_agent(
                [sys.executable, Path(__file__).with_name("long_agent.py"), str(task.turns), "tools", "stream"]
            )
        elif task.tools:
            await r.chat(tools=[look]).send(task.prompt)  # Until the budget of turns ends it.
        else:
            chat, message = r.chat(), task.prompt
            for _ in range(task.turns):
                await chat.send(message)
                message = await look()

    @reward
    async def turns(self, task: Errand, trace: Trace) -> float:
        trace.metrics["pid"] = os.getpid()
        return len(trace.turns)
