"""A classic verifiers environment with a tool."""

import asyncio
import os
from concurrent.futures import ProcessPoolExecutor

import verifiers as vf
from datasets import Dataset


def add(a: int, b: int) -> int:
    """Add two integers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def load_environment(count=4):
    pool = ProcessPoolExecutor(max_workers=1)  # Made at load, as MathRubric's is.

    async def correct(completion, answer):
        if answer == "unscorable":
            raise ValueError("this task has no answer")
        helper_parent = await asyncio.wrap_future(pool.submit(os.getppid))
        return float(answer in completion[-1]["content"] and helper_parent == os.getpid())

    rows = [{"question": f"What is {i} + 40?", "answer": str(i + 40)} for i in range(count)]
    return vf.ToolEnv(dataset=Dataset.from_list(rows), tools=[add], rubric=vf.Rubric(funcs=[correct]), max_turns=4)
