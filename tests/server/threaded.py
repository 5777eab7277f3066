"""An environment whose loading starts a thread that lasts. Tests edit a copy of it."""

import threading

from rolloutd.envs import Env, Task, reward

VERSION = 1

threading.Thread(target=threading.Event().wait, daemon=True).start()


class Priced(Task):
    price: int


class Threaded(Env[Priced]):
    task_file = "tasks.jsonl"

    async def rollout(self, task, r):
        pass

    @reward
    async def version(self, task):
        return VERSION * task.price
