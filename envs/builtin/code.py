"""Function-writing tasks in HumanEval's format, scored by their tests in a sandbox."""

import ast
import json
import keyword
import secrets
import warnings
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field, PositiveFloat, field_validator, model_validator

from ...protocol.trace import Trace
from ...runtimes import SandboxError, SandboxSpec
from ...runtimes.spec import GIB, MIB, Size
from ..env import Env, Task
from ..rewards import reward
from ..rollout import Rollout
from .code_reply import programs_in

JUDGE = Path(__file__).with_name("code_judge.py").read_text()


class Problem(Task):
    prompt: str  # pyright: ignore[reportIncompatibleVariableOverride]
    entry_point: str
    test: str
    task_id: str | None = None

    @field_validator("entry_point")
    @classmethod
    def _is_a_name(cls, name: str) -> str:
        if not (name := name.strip()).isidentifier() or keyword.iskeyword(name):
            raise ValueError(f"{name!r} is not the name of a function")
        return name

    @field_validator("test")
    @classmethod
    def _defines_check(cls, test: str) -> str:
        # Found now, a broken test stops the start. Found later, it would score every reply 0.
        try:
            functions = _functions_in(test)
        except SyntaxError as error:
            raise ValueError(f"it is not valid Python: {error.msg}, in its line {error.lineno}") from None
        if "check" not in functions:
            raise ValueError("it must define `def check(candidate)`")
        return test

    @model_validator(mode="after")
    def _prompt_is_code(self) -> Self:
        if self.entry_point not in (functions := _functions_in(self.preamble())):
            found = ", ".join(functions) or "no function"
            raise ValueError(f"entry_point is {self.entry_point!r}, but the prompt defines {found}")
        return self

    def preamble(self) -> str:
        """The prompt as a whole module. Tests and replies both use its imports and helpers."""
        try:
            _functions_in(self.prompt)
        except SyntaxError as error:
            try:
                _functions_in(stubbed := f"{self.prompt}\n    pass\n")
            except SyntaxError:
                raise ValueError(
                    f"the prompt must be Python that ends in a function's head: {error.msg}, in its line {error.lineno}"
                ) from None
            return stubbed
        return self.prompt


class Code(Env[Problem]):
    """The model completes a Python function, and earns 1 if the task's tests pass."""

    class Options(BaseModel):
        timeout: PositiveFloat = Field(default=10, allow_inf_nan=False)  # seconds, without waits for a busy CPU
        memory: Size = Field(default=GIB, ge=64 * MIB)
        system_prompt: str | None = None
        sandbox: SandboxSpec = SandboxSpec()

    options: Options

    def __init__(self) -> None:
        self.system_prompt = self.options.system_prompt
        self.sandbox = self.options.sandbox
        # The judge keeps the time. This is for code that stops the judge, and leaves room for a crowded machine.
        self._patience = 60 + 15 * self.options.timeout
        self.reward_timeout = self._patience + 900  # A remote sandbox can take minutes to start.

    @reward
    async def passed(self, task: Problem, trace: Trace, r: Rollout) -> bool:
        started, passed = secrets.token_hex(16), secrets.token_hex(16)
        order = {
            "programs": programs_in(trace.completion, task.prompt, task.preamble(), task.entry_point),
            "preamble": task.preamble(),
            "entry_point": task.entry_point,
            "test": task.test,
            "timeout": self.options.timeout,
            "memory": int(self.options.memory),
            "started": started,
            "passed": passed,
        }
        async with r.sandbox(keep=False) as box:
            result = await box.run(
                ["python3", "-I", "-c", JUDGE],
                stdin=json.dumps(order),
                env={"OPENBLAS_NUM_THREADS": "1"},  # Each thread reserves memory, which counts against the limit.
                timeout=self._patience,
            )
        if started not in result.stdout:  # None of the model's code has run, so this is not its doing.
            raise SandboxError(
                f"the tests of {task.task_id or task.entry_point} did not start (status {result.exit_code}). "
                f"The sandbox needs python3 and what the task imports. {result.stderr[-2000:]}",
                retryable=result.timed_out,
            )
        if passed in result.stdout:
            r.info["outcome"] = "passed"
            return True
        r.info["outcome"] = result.stderr.strip()[-500:] or "the code killed or stopped the tests"
        return False


def _functions_in(source: str) -> list[str]:
    with warnings.catch_warnings(action="ignore"):  # Docstrings in public data hold escapes such as \d.
        return [node.name for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
