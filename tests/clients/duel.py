"""A game of two players. The task says how much the first wins from the second."""

import itertools

from rolloutd.envs import Env, Task, reward

_started = itertools.count()


class Match(Task):
    stakes: list[float] = [1]  # Dealt to rollouts in turn. A negative one fails its rollout.


class Duel(Env[Match]):
    def tasks(self):
        return [Match(prompt="Move.")]

    async def rollout(self, task, r):
        r.info["stake"] = task.stakes[next(_started) % len(task.stakes)]
        first, second = r.chat(name="first"), r.chat(name="second")
        await first.send("first: open")
        await second.send("second: answer")
        await first.send("first: close")

    @reward
    def won(self, trace):
        if (stake := trace.info["stake"]) < 0:
            raise ValueError("dealt a failure")
        return {"first": stake, "second": -stake}
