"""Small sums. The model knows most of them, but it rambles, and a reply that runs out of tokens earns nothing."""

import re

from rolloutd.envs import Env, Task, reward


class Sum(Task):
    answer: int


class Sums(Env[Sum]):
    system_prompt = "Be brief."

    def tasks(self):
        return [Sum(prompt=f"What is {a} + {b}?", answer=a + b) for a in range(1, 10) for b in range(1, 10)]

    @reward
    def correct(self, task, trace):
        return not trace.truncated and re.findall(r"\d+", trace.completion)[-1:] == [str(task.answer)]
