"""Environments that both 0.1.0 and today's code serve. They may use nothing newer than 0.1.0."""

import asyncio
import os
from importlib.metadata import version

import rolloutd.envs
from rolloutd.envs import Env, Task, group_reward, reward


class Sum(Task):
    prompt: str = "What is 2 + 3?"
    gate: str | None = None  # After its model call, a rollout waits until this file exists.
    waiting: int | None = None  # The member that does so, if not all.
    slow_to_stop: bool = False


async def passing(gate):
    while not os.path.exists(gate):
        await asyncio.sleep(0.02)


class Sums(Env[Sum]):
    def tasks(self):
        return [Sum(prompt=f"What is {index} + 3?", gate="gate" if index >= 4 else None) for index in range(8)]

    async def rollout(self, task, r):
        r.info.update(version=version("rolloutd"), file=rolloutd.envs.__file__)
        await r.chat().send(task.prompt)
        if task.gate and task.waiting in (None, int(r.trace.id.rpartition("-")[2])):
            try:
                await passing(task.gate)
            finally:
                if task.slow_to_stop:
                    await passing(task.gate)

    @reward
    def answered(self, trace):
        return float(bool(trace.completion))


class Contest(Sums):
    @group_reward
    def peers(self, traces):
        return [len(traces)] * len(traces)
