"""The single-turn work, written for rolloutd. The reward is a plain function, so it pays for a hop to a thread."""

import os

from rolloutd.envs import Env, Task, reward
from rolloutd.protocol import Trace


class Question(Task):
    answer: str


class Questions(Env[Question]):
    def tasks(self) -> list[Question]:
        return [Question(prompt="What is 6 * 7?", answer="42")]

    @reward
    def correct(self, task: Question, trace: Trace) -> float:
        trace.metrics["pid"] = os.getpid()
        return float(trace.completion.endswith(task.answer))
