"""A classic verifiers environment whose first two tasks end their worker. The third waits for a file."""

import asyncio
import ctypes
import os

import verifiers as vf
from datasets import Dataset


def load_environment(gate):
    async def correct(answer):
        if answer == "crash":
            ctypes.string_at(0)
        if answer == "exit in a thread":
            await asyncio.to_thread(os._exit, 1)
        while not os.path.exists(gate):
            await asyncio.sleep(0.2)
        return 1.0

    rows = [{"question": "What is 2 + 3?", "answer": answer} for answer in ("crash", "exit in a thread", "wait")]
    return vf.SingleTurnEnv(dataset=Dataset.from_list(rows), rubric=vf.Rubric(funcs=[correct]))
