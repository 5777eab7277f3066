"""Environments that talk until a limit stops them, with rewards that are broken until a file exists."""

import math
from pathlib import Path

from rolloutd.envs import Env, Task, group_reward, reward


class Talk(Task):
    prompt: str = "say more"
    mended: Path
    fault: str = "raises"
    limit: str  # The stop condition that earns the reward.


def judged(task, trace):
    if task.mended.exists():
        return float(trace.stop_condition == task.limit)
    if task.fault == "raises":
        raise KeyError("answer")
    return math.nan


class Talker(Env[Talk]):
    async def rollout(self, task, r):
        chat = r.chat()
        await chat.send(task.prompt)
        while task.limit != "completed" and not r.stopped:
            await chat.send(task.prompt)

    @reward
    async def stopped_as_expected(self, task, trace):
        return judged(task, trace)


class Talkers(Talker):
    stopped_as_expected = None

    @group_reward
    async def all_stopped_as_expected(self, task, traces):
        return [judged(task, trace) for trace in traces]
