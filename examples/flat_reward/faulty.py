"""Three environments whose reward goes flat, each for a planted reason. See docs/guides/bad-reward.md."""

import random
from collections import deque

from rolloutd.envs import Env, Task, Trace, final_answer, reward


class Sum(Task):
    answer: str


def sums(largest: int, spell=str) -> list[Sum]:
    dice = random.Random(0)
    pairs = [(dice.randint(largest // 2, largest), dice.randint(largest // 2, largest)) for _ in range(200)]
    return [Sum(prompt=f"What is {a} + {b}?", answer=spell(a + b)) for a, b in pairs]


class Sums(Env[Sum]):
    @reward
    def correct(self, task: Sum, trace: Trace) -> bool:
        return final_answer(trace) == task.answer


class Calculator(Sums):
    def __init__(self):
        self.connections = deque(range(200))
        self.tools = [self.add]

    def tasks(self):
        return sums(99)

    def add(self, a: int, b: int) -> int:
        """Add two integers."""
        self.connections.pop()  # And never puts it back.
        return a + b


class LongSums(Sums):
    def tasks(self):
        return sums(10**12)


class Invoices(Sums):
    def tasks(self):
        return sums(9999, "{:,}".format)
