"""Math problems from a task file, checked by math-verify."""

import ast
import contextlib
import importlib.util
import re

from pydantic import BaseModel, PositiveFloat, PositiveInt, field_validator

from ...protocol.errors import missing_extra
from ...protocol.trace import Trace
from ..answers import final_answer
from ..env import Env, Task
from ..rewards import reward
from .math_checker import Checkers


class MathProblem(Task):
    answer: str
    solution: str | None = None  # A worked solution, for `rolloutd check`.

    @field_validator("answer", mode="before")
    @classmethod
    def _join_parts(cls, answer: object) -> object:
        """Some data sets give a list of the answer's parts, or such a list as text."""
        if isinstance(answer, str) and re.fullmatch(r"\s*\[\s*(['\"]).*\1\s*\]\s*", answer, re.DOTALL):
            # A backslash that was not doubled starts a LaTeX command: \frac holds no form feed.
            escaped = re.sub(r"""\\(\\|['"]|u[0-9a-f]{4})?""", lambda found: found[0] if found[1] else r"\\", answer)
            with contextlib.suppress(ValueError, SyntaxError):
                answer = ast.literal_eval(escaped.strip())
        if isinstance(answer, list) and all(isinstance(part, str | int | float) for part in answer):
            return ", ".join(map(str, answer))
        return answer

    @field_validator("answer")
    @classmethod
    def _final_answer(cls, answer: str) -> str:
        answer = answer.rpartition("####")[2].strip()
        if not answer:
            raise ValueError("it is empty")
        return answer

    @field_validator("solution", mode="before")
    @classmethod
    def _only_text(cls, solution: object) -> str | None:
        return solution if isinstance(solution, str) else None


Problem = MathProblem  # Environments that extend `Math` import it by this name too.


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

    def reference_reply(self, task: MathProblem) -> str:
        boxed = (text for text in (task.solution, task.answer) if text and r"\boxed" in text)
        return next(boxed, rf"\boxed{{{task.answer}}}")

    @reward
    async def correct(self, task: MathProblem, trace: Trace) -> bool:
        verdict = await self._checkers.check(task.answer, final_answer(trace))
        trace.metrics["check_timed_out"] = verdict == "timeout"
        return verdict == "equal"
