"""A native environment with a tool and two weighted rewards."""

from rolloutd.envs import Env, Task, reward


class Sum(Task):
    answer: str


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


class Sums(Env[Sum]):
    def tasks(self):
        return [Sum(prompt=f"What is {i} + 40?", answer=str(i + 40)) for i in range(4)]

    async def rollout(self, task, r):
        r.info["awkward"] = {1: 2**70, "text": "half a pair: \ud83d"}
        await r.chat(tools=[add]).send(task.prompt)

    @reward
    def correct(self, task, trace):
        return float(task.answer in trace.completion)

    @reward(weight=0.25)
    def short(self, task, trace):
        return float(len(trace.completion) < 20)
