"""Two sums in one conversation, where the second builds on the first. Each turn has a reward of its own."""

import itertools
import re

from rolloutd.envs import Env, Task, reward


class Total(Task):
    follow_up: str
    answers: list[int]


class Totals(Env[Total]):
    system_prompt = "Be brief."

    def tasks(self):
        for a, b, c in itertools.product(range(1, 5), repeat=3):
            yield Total(prompt=f"What is {a} + {b}?", follow_up=f"What is {a + b} + {c}?", answers=[a + b, a + b + c])

    async def rollout(self, task, r):
        chat = r.chat()
        await chat.send(task.prompt)
        await chat.send(task.follow_up)

    @reward(weight=0.5)
    def correct(self, task, trace):
        scores = {}
        for index, (turn, answer) in enumerate(zip(trace.turns, task.answers, strict=False)):
            numbers = re.findall(r"\d+", trace.messages[turn.message]["content"])
            scores[index] = turn.finish_reason == "stop" and numbers[-1:] == [str(answer)]
        return scores
