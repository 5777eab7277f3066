"""Math problems from a task file, checked by math-verify."""

import importlib.util
import re

from pydantic import BaseModel, PositiveFloat, PositiveInt, field_validator

from ...protocol.errors import missing_extra
from ...protocol.trace import Trace
from ..env import Env, Task
from ..rewards import reward
from .math_checker import Checkers


class MathProblem(Task):
    answer: str

    @field_validator("answer")
    @classmethod
    def _final_answer(cls, answer: str) -> str:
        answer = answer.rpartition("####")[2].strip()
        if not answer:
            raise ValueError("it is empty")
        # A small or large float prints as 1e-05, where LaTeX would see Euler's number.
        return re.sub(r"^(-?\d+(?:\.\d+)?)[eE]\+?(-?)0*(\d+)$", r"\1 \\times 10^{\2\3}", answer)


class Math(Env[MathProblem]):
    """Scores 1 when the reply's final answer equals the task's, as mathematics and not as text."""

    class Options(BaseModel):
        system_prompt: str = r"Reason step by step, and put your final answer in \boxed{}."
        checkers: PositiveInt = 2  # Processes for each worker, at most.
        check_seconds: PositiveFloat = 5.0  # Of CPU, for one reply.

    options: Options

    def __init__(self) -> None:
        if not importlib.util.find_spec("math_verify"):
            raise missing_extra("The math environment", "math")
        self.system_prompt = self.options.system_prompt

    async def setup(self) -> None:
        self._checkers = Checkers(self.options.checkers, self.options.check_seconds)

    async def teardown(self) -> None:
        await self._checkers.aclose()

    @reward
    async def correct(self, task: MathProblem, trace: Trace) -> bool:
        verdict = await self._checkers.check(task.answer, trace.completion)
        trace.metrics["check_timed_out"] = verdict == "timeout"
        return verdict == "equal"
