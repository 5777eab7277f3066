"""Rollouts of three turns, whose reward is the number of tokens that the engine says it sampled."""

from rolloutd.envs import Env, Rollout, Task, reward
from rolloutd.protocol import Trace


class Talks(Env[Task]):
    def tasks(self) -> list[Task]:
        return [Task(prompt=f"Talk {number}.") for number in range(1000)]

    async def rollout(self, task: Task, r: Rollout) -> None:
        chat = r.chat()
        for _ in range(3):
            await chat.send(task.prompt)

    @reward
    def length(self, task: Task, trace: Trace) -> float:
        return sum(int(message["content"]) for message in trace.messages if message["role"] == "assistant")
