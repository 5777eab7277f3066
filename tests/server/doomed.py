"""Environments that fail to start, once the file that DOOMED_GATE names exists."""

import os
import time

from rolloutd.envs import Env, Task, reward


def fail():
    while not os.path.exists(os.environ["DOOMED_GATE"]):
        time.sleep(0.02)
    raise RuntimeError("the licence server is down")


class AtLoad(Env[Task]):
    def tasks(self):
        fail()

    @reward
    async def done(self):
        return 1.0


class AtSetup(AtLoad):
    def tasks(self):
        return [Task(prompt="hello")]

    async def setup(self):
        fail()
