"""The rough day's work, which every side's environment and the engines draw from a task's seed."""

import asyncio
import os
import random
import signal

POISON_TURN = 2


def prompt(seed: int, poison: bool) -> str:
    """The engines read the seed from it, and whether the task is innocent."""
    return f"{'poison' if poison else 'task'} {seed}."


def turn_length(seed: int, turn: int) -> int:
    """In tokens, with the closing one. Half of the turns have under 13, and one in 100 has over 170."""
    return min(int(8 * random.Random(f"turn {seed} {turn}").paretovariate(1.5)), 256)


async def use_tool(seed: int, turn: int, poison: bool) -> str:
    """The environment's answer to a turn."""
    if poison and turn == POISON_TURN:
        os.kill(os.getpid(), signal.SIGKILL)
    await asyncio.sleep(min(0.02 * random.Random(f"tool {seed} {turn}").paretovariate(1.2), 5))
    return "hello"
