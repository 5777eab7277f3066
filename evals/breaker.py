"""Stops a run that is failing for one reason, and lets one with a few bad tasks go on."""

import asyncio

from ..protocol.trace import Trace, TraceError

# Faults that no task can cause, by error code, with what to check.
ENDPOINT_FAULTS = {
    "unreachable": "the model's URL is wrong, or its server is down. Check --base-url",
    "auth": "the endpoint refuses the API key. Check --api-key-var and the variable that it names",
    "not_found": "the endpoint does not know this model or path. Check --model and --base-url",
}
# How many failures in a row are suspicious.
ENDPOINT_ROLLOUTS = 3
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
                advice = advice_for(self._error.phase, self._error.code)
                raise Stopped(
                    f"the last {self._rollouts} rollouts all failed for one reason: {self._error.cause}\n"
                    + (advice or "If only some tasks are at fault, add --keep-going.")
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
        if advice_for(error.phase, error.code):
            return self._rollouts >= ENDPOINT_ROLLOUTS
        limit = TASKS_AFTER_A_SUCCESS if self._has_succeeded else TASKS_BEFORE_ANY_SUCCESS
        return self._rollouts >= limit and len(self._tasks) >= min(limit, self._num_tasks)


def advice_for(phase: str, code: str) -> str | None:
    return f"It seems that {ENDPOINT_FAULTS[code]}." if phase == "model" and code in ENDPOINT_FAULTS else None
