"""Environments that open files, or start a thread, while they load."""

import asyncio
import os
import threading
import time
from pathlib import Path

from rolloutd.envs import Env, Task, reward

LOADED_BY = os.getpid()
RECORD = 2**16  # Larger than a file's buffer.


class Visit(Task):
    prompt: str = "hello"
    meeting: Path | None = None  # A folder in which two workers wait for each other.
    read: str | None = None
    record: int | None = None  # Read this one, or else the next.
    write: str | None = None


async def meet(folder):
    (folder / str(os.getpid())).touch()
    while len(os.listdir(folder)) < 2:
        await asyncio.sleep(0.01)


class Archive(Env[Visit]):
    def __init__(self):
        folder = Path(os.environ["ARCHIVE"])
        for name in ("records", "deleted"):
            (folder / name).write_text("".join(str(digit) * RECORD for digit in range(10)))
        records = folder / "records"
        self.files = {
            "binary": records.open("rb"),
            "text": records.open(),
            "unbuffered": records.open("rb", buffering=0),
            "updatable": records.open("r+b"),
            "deleted": (folder / "deleted").open("rb"),
            "begun": records.open("rb"),
            "a": (folder / "a.log").open("a"),
            "w": (folder / "w.log").open("w"),
        }
        (folder / "deleted").unlink()
        self.files["begun"].read(RECORD)
        for mode in "aw":
            print("loaded", file=self.files[mode], flush=True)

    async def rollout(self, task, r):
        file = self.files[task.read or task.write]
        if task.record is not None:
            file.seek(task.record * RECORD)
        await meet(task.meeting)
        if task.read:
            record = file.read(RECORD)
            r.info["digits"] = "".join(sorted(set(record if isinstance(record, str) else record.decode())))
        else:
            for line in range(100):
                print(task.prompt, line, file=file, flush=True)
                await asyncio.sleep(0)

    @reward
    async def done(self):
        return 1.0


class BriefThread(Env[Task]):
    def tasks(self):
        threading.Thread(target=time.sleep, args=[1]).start()
        return [Task(prompt="hello")]

    async def rollout(self, task, r):
        r.info["forked"] = os.getpid() != LOADED_BY

    @reward
    async def done(self):
        return 1.0
