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


def broken_metric(completion):
    raise ValueError("a metric does not count towards the reward")


def load_environment(count=4):
    pool = ProcessPoolExecutor(max_workers=1)  # Made at load, as MathRubric's is.

    async def correct(completion, answer):
        if answer == "unscorable":
            raise ValueError("this task has no answer")
        if answer == "nan":
            return float(answer)
        helper_parent = await asyncio.wrap_future(pool.submit(os.getppid))
        return float(answer in completion[-1]["content"] and helper_parent == os.getpid())

    rows = [{"question": f"What is {i} + 40?", "answer": str(i + 40)} for i in range(count)]
    rows += [{"question": "What is 2 + 3?", "answer": answer} for answer in ("unscorable", "nan")]
    rubric = vf.Rubric(funcs=[correct, broken_metric], weights=[1.0, 0.0])
    return vf.ToolEnv(dataset=Dataset.from_list(rows), tools=[add], rubric=rubric, max_turns=4)
