"""An environment whose reward is a rollout's place in its group."""

from rolloutd.envs import Env, Task, group_reward


class Ranked(Env[Task]):
    def tasks(self):
        return [Task(prompt="hello")]

    @group_reward
    def place(self, traces):
        return list(range(len(traces)))
