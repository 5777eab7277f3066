"""An environment whose tasks say how each rollout should go."""

import itertools

from pydantic import BaseModel

from rolloutd.envs import Env, Task, reward

_started = itertools.count()


class Exercise(Task):
    turns: int = 1
    fresh: bool = False  # Each turn in a new conversation, which makes a new sequence.
    tools: bool = False
    rewards: list[float] = []  # Dealt to rollouts in turn. A negative one fails its rollout.


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


class Drill(Env[Exercise]):
    class Options(BaseModel):
        count: int = 4

    options: Options

    def tasks(self):
        return [Exercise(prompt=f"hello {index}") for index in range(self.options.count)]

    async def rollout(self, task, r):
        r.info["dealt"] = task.rewards[next(_started) % len(task.rewards)] if task.rewards else None
        tools = [add] if task.tools else []
        chat = r.chat(tools=tools)
        await chat.send(task.prompt)
        for turn in range(1, task.turns):
            await (r.chat(tools=tools) if task.fresh else chat).send(f"turn {turn}")

    @reward
    def score(self, trace):
        dealt = trace.info["dealt"]
        if dealt is not None and dealt < 0:
            raise ValueError("dealt a failure")
        return len(trace.completion) if dealt is None else dealt
