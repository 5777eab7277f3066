"""Environments for the eval tests, which copy and edit this file."""

from rolloutd.envs import Env, Task, group_reward, reward


class Question(Task):
    answer: str


class Quiz(Env[Question]):
    def tasks(self):
        return [Question(prompt=f"Say {number}", answer=str(number)) for number in range(200)]

    @reward
    def correct(self, task, trace):
        return float(trace.completion == task.answer)


class Contest(Quiz):
    @group_reward
    def size(self, task, traces):
        return [float(len(traces))] * len(traces)


class Boxed(Quiz):
    keep_sandbox = True

    def tasks(self):
        return super().tasks()[1:]

    @reward
    def tidy(self, box):
        return 1
