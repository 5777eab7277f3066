"""Stops a run that is failing for one reason, and lets one with a few bad tasks go on."""

import asyncio

from ..protocol.trace import Trace, TraceError

ADVICE = {  # By error code, for faults that are seldom a task's.
    "model_unreachable": "The model's URL is wrong, or its server is down. Check --base-url.",
    "model_url": "The model's URL is wrong. Check --base-url.",
    "model_key": "The API key is wrong or missing. Check --api-key-var, and the variable that it names.",
    "model_name": "The model's name is wrong. Check --model.",
    "model_tokenizer": "The tokenizer cannot be used. Check --tokenizer.",
}
# How long a streak of failures has to be.
UNREACHABLE_ROLLOUTS = 3  # Each has already retried for seconds.
REFUSED_TASKS, REFUSED_ROLLOUTS = 10, 200  # These fail at once, and a content filter may refuse single tasks.
TASKS_BEFORE_ANY_SUCCESS = 20
TASKS_AFTER_A_SUCCESS = 100


class Stopped(Exception):
    """The run cannot go on until someone mends the cause. It can then be resumed."""


class Breaker:
    """After a streak of like failures, holds new requests back until those in flight give a verdict.

    A streak alone proves nothing: bad tasks often fail at once, while good ones take minutes.
    """

    def __init__(self, num_tasks: int, *, has_succeeded: bool, enabled: bool = True) -> None:
        self._num_tasks = num_tasks
        self._has_succeeded = has_succeeded
        self._enabled = enabled
        self._in_flight = 0
        self._error: TraceError | None = None
        self._rollouts = 0
        self._tasks: set[int] = set()
        self._reported = asyncio.Event()

    async def admit(self) -> None:
        """Call before each request. Raises Stopped."""
        while self._error and self._is_suspicious(self._error):
            if not self._in_flight:
                raise Stopped(
                    f"the last {self._rollouts} rollouts all failed for one reason: {self._error.cause}\n"
                    + ADVICE.get(self._error.code, "If only some tasks are at fault, add --keep-going.")
                )
            self._reported.clear()
            await self._reported.wait()
        self._in_flight += 1

    def report(self, task: int, traces: list[Trace]) -> None:
        self._in_flight -= 1
        self._reported.set()
        errors = [trace.error for trace in traces if trace.error]
        error = errors[0] if len(errors) == len(traces) else None
        self._has_succeeded |= error is None
        if not (error and self._error and (error.phase, error.code) == (self._error.phase, self._error.code)):
            self._rollouts = 0
            self._tasks.clear()
        self._error = error if self._enabled else None
        self._rollouts += len(errors)
        self._tasks.add(task)

    def _is_suspicious(self, error: TraceError) -> bool:
        if error.code == "model_unreachable":
            return self._rollouts >= UNREACHABLE_ROLLOUTS
        if error.code in ADVICE:
            return self._spans(REFUSED_TASKS) or self._rollouts >= REFUSED_ROLLOUTS
        return self._spans(TASKS_AFTER_A_SUCCESS if self._has_succeeded else TASKS_BEFORE_ANY_SUCCESS)

    def _spans(self, tasks: int) -> bool:
        return self._rollouts >= tasks and len(self._tasks) >= min(tasks, self._num_tasks)
