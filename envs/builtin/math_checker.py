"""math-verify in helper processes, which run this module and answer each check with a verdict.

Its time-outs need the main thread, and a reply like 9^9^9^9 can keep it busy for good.
"""

import asyncio
import contextlib
import logging
import resource
import signal
import sys
from typing import Any

from ...protocol.errors import Failure
from ...protocol.trace import Phase
from ...system.helper import Helper, connect_to_parent, module_command
from ...system.linux import describe_exit
from ...system.tasks import BackgroundTasks

MAX_REPLY = 100_000  # Characters from the end, where the final answer stands.


class Checkers:
    """Up to `count` helpers. One starts when first needed, and another only if those that run are busy."""

    def __init__(self, count: int, seconds: float) -> None:
        self._command = [*module_command(__name__), str(seconds)]
        self._room = asyncio.Semaphore(count)
        self._idle: list[Helper[str]] = []
        self._checks = BackgroundTasks()

    async def check(self, answer: str, reply: str) -> str:
        """One of "equal", "different" and "timeout"."""
        await self._room.acquire()
        # The check outlives a cancelled rollout, or the next check would read this one's verdict.
        check = self._checks.start(self._ask(answer, reply[-MAX_REPLY:]))
        check.add_done_callback(lambda _: self._room.release())
        verdict = await asyncio.shield(check)
        if verdict == "bad_answer":
            raise Failure(
                f"math-verify cannot read the task's answer, {answer!r:.200}", phase=Phase.SCORING, code="bad_reward"
            )
        return verdict

    async def aclose(self) -> None:
        await self._checks.aclose()
        while self._idle:
            await self._idle.pop().stop()

    async def _ask(self, answer: str, reply: str) -> str:
        verdict = await self._ask_helper(answer, reply, self._idle.pop() if self._idle else None)
        if isinstance(verdict, int) and verdict != -signal.SIGPROF:  # An idle helper may have been killed.
            verdict = await self._ask_helper(answer, reply)
        if isinstance(verdict, str):
            return verdict
        # If a helper survives the task without this reply, the reply ended the others, and must not escape its 0.
        control = await self._ask_helper(answer, "")
        if isinstance(control, str):
            return control if control == "bad_answer" else "timeout"
        raise Failure(
            f"math-verify's process {describe_exit(control)}", phase=Phase.SCORING, code="exception", retryable=True
        )

    async def _ask_helper(self, answer: str, reply: str, helper: Helper[str] | None = None) -> str | int:
        """The verdict, or the exit status of a helper that gave none."""
        helper = helper or Helper[str](self._command, str, stdout=2)
        try:
            helper.messages.post((answer, reply))
            return await helper.messages.listen()
        except EOFError:
            return await helper.stop(None)
        finally:
            if helper.process.returncode is None:
                self._idle.append(helper)


class _TooSlow(BaseException):
    pass


def _interrupt(*_: Any) -> None:
    raise _TooSlow


def _verdict(answer: str, reply: str) -> str:
    from .math_compare import read_answer, states

    try:
        expected = read_answer(answer)
    except _TooSlow:  # The task's fault, which must not score every reply 0.
        expected = []
    if not expected:
        return "bad_answer"
    return "equal" if states(reply, expected) else "different"


def _serve(seconds: float) -> None:
    parent = connect_to_parent(tuple[str, str])
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own time-outs are off.
    _verdict(r"\frac{1}{2}", "$x + 1$")  # Imports and builds its parsers, off the first reply's clock.
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30, 4 * 2**30))
    signal.signal(signal.SIGVTALRM, _interrupt)
    while True:
        answer, reply = parent.receive()
        # CPU time, not the clock's as in math-verify, so that a busy machine cannot turn a right answer into 0.
        signal.setitimer(signal.ITIMER_PROF, 2 * seconds + 1)  # Kills code that never looks at signals.
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            verdict = _verdict(answer, reply)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        except _TooSlow:
            verdict = "timeout"
        signal.setitimer(signal.ITIMER_PROF, 0)
        parent.send(verdict)


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        _serve(float(sys.argv[1]))
