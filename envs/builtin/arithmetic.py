"""Sums, differences and products, generated from a seed."""

import operator
import random
import re
from collections.abc import Iterator
from decimal import Decimal

from pydantic import BaseModel, PositiveInt

from ...protocol.trace import Trace
from ..answers import final_answer
from ..env import Env, Task
from ..rewards import reward

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}

# A minus right after a digit is a subtraction, not a sign.
NUMBER = re.compile(r"(?:(?<![\d)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


class Question(Task):
    answer: int | Decimal


class Arithmetic(Env[Question]):
    """Scores 1 when the last number after the reply's reasoning is the answer."""

    class Options(BaseModel):
        count: PositiveInt = 100
        seed: int = 0
        largest: PositiveInt = 99

    options: Options

    def tasks(self) -> Iterator[Question]:
        rng = random.Random(self.options.seed)
        for _ in range(self.options.count):
            a, b = rng.randint(1, self.options.largest), rng.randint(1, self.options.largest)
            sign = rng.choice(list(OPERATIONS))
            yield Question(prompt=f"What is {a} {sign} {b}?", answer=OPERATIONS[sign](a, b))

    def reference_reply(self, task: Question) -> str:
        return f"{Decimal(task.answer):f}"

    @reward
    async def correct(self, task: Question, trace: Trace) -> bool:  # Async, because it is too quick to need a thread.
        numbers = NUMBER.findall(final_answer(trace)[-10_000:].replace("−", "-"))
        return bool(numbers) and Decimal(numbers[-1].replace(",", "")) == task.answer
