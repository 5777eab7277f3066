"""Coding tasks, scored by their tests in a sandbox."""

import asyncio
import json
import secrets
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, PositiveFloat

from ...protocol.errors import Failure
from ...protocol.trace import Phase, Trace
from ...runtimes import SandboxError, SandboxSpec
from ...runtimes.spec import GIB, MIB, Size
from ..answers import answer_with_indent
from ..env import Env
from ..rewards import reward
from ..rollout import Rollout
from .code_problem import CodeCase, Problem

# The sandbox may lack rolloutd, so the judge's modules travel as arguments, each after those that it imports.
_MODULES = ("code_values", "code_reply", "code_child", "code_remote", "code_blame", "code_cases", "code_judge")
_LOADER = """
import sys
sys.modules["judge"] = type(sys)("judge")
for name, source in zip(sys.argv[1::2], sys.argv[2::2]):
    module = sys.modules["judge." + name] = type(sys)("judge." + name)
    module.__package__ = "judge"
    exec(compile(source, name, "exec"), vars(module))
del sys.argv[1:]
module.main()
"""
_JUDGE = ["python3", "-I", "-c", _LOADER]
_JUDGE += [word for name in _MODULES for word in (name, Path(__file__).with_name(f"{name}.py").read_text())]


class Outcome(NamedTuple):
    # "raised": the tests' own code raised, perhaps at a wrong result. "broken": it would have at any result.
    verdict: Literal["passed", "failed", "raised", "broken"]
    text: str


class Code(Env[Problem]):
    """The model writes a Python function or program, and earns 1 if the task's tests pass."""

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
        # The reference may run too, and a remote sandbox can take minutes to start.
        self.reward_timeout = 2 * self._patience + 900

    async def rollout(self, task: Problem, r: Rollout) -> None:
        await r.chat(tools=self.tools).send(task.question())

    def reference_reply(self, task: Problem) -> str | None:
        return f"````python\n{source}\n````" if (source := task.reference()) else None

    @reward
    async def passed(self, task: Problem, trace: Trace, r: Rollout) -> bool:
        outcome = await self._test(task, answer_with_indent(trace), r)
        r.info["outcome"] = outcome.text
        broken = outcome.verdict == "broken"
        if outcome.verdict in ("raised", "broken") and (reference := self.reference_reply(task)):
            control = await self._test(task, reference, r)
            broken = control == outcome or (broken and control.verdict != "passed")
        if broken:
            cause = f"the tests of {_name(task)} are broken: {outcome.text}. Mend the task, or remove it."
            raise Failure(cause, phase=Phase.SCORING, code="bad_reward")
        return outcome.verdict == "passed"

    async def _test(self, task: Problem, reply: str, r: Rollout) -> Outcome:
        words = {name: secrets.token_hex(16) for name in ("started", "passed", "raised", "broken")}
        cases = await asyncio.to_thread(task.cases) if task.has_cases else []
        order = self._order(task, cases, reply, words)
        async with r.sandbox(keep=False) as box:
            result = await box.run(
                _JUDGE,
                stdin=order,
                env={"OPENBLAS_NUM_THREADS": "1"},  # Each thread reserves memory, which counts against the limit.
                timeout=self._patience,
            )
        if words["started"] not in result.stdout:  # None of the model's code has run, so this is not its doing.
            raise SandboxError(
                f"the tests of {_name(task)} did not start (status {result.exit_code}). "
                f"The sandbox needs python3 and what the task imports. {result.stderr[-2000:]}",
                retryable=result.timed_out,
            )
        if words["passed"] in result.stdout:
            return Outcome("passed", "passed")
        verdict = "broken" if words["broken"] in result.stdout else "raised"
        text = result.stderr.strip()[-600:] or "the code killed or stopped the tests"
        return Outcome(verdict if words[verdict] in result.stdout else "failed", text)

    def _order(self, task: Problem, cases: list[CodeCase], reply: str, words: dict[str, str]) -> str:
        inputs = task.base_input + task.plus_input
        return json.dumps(
            {
                "reply": reply,
                "names": task.reply_names(),
                "head": task.prompt if task.is_completion else "",
                "preamble": task.preamble(),
                "test": task.test_code(),
                "modules": task.test_modules(),
                "cases": [(case.input, case.output) for case in cases],
                "inputs": inputs,
                "reference": task.reference() if inputs else "",
                "atol": task.atol,
                "timeout": self.options.timeout,
                "memory": int(self.options.memory),
                **words,
            }
        )


def _name(task: Problem) -> str:
    return task.task_id or task.entry_point or f"{task.prompt!r:.60}"
