"""math-verify in processes of its own, which run this module and answer a line of JSON with a word.

Its time-outs need the main thread, and a reply like 9^9^9^9 can keep it busy for good.
"""

import asyncio
import contextlib
import contextvars
import json
import os
import signal
import sys
from typing import Any

from ...protocol.errors import Failure

MAX_REPLY = 100_000  # Characters from the end, where the final answer stands.


class Checker:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._process: asyncio.subprocess.Process | None = None

    async def check(self, answer: str, reply: str) -> str:
        status = None
        for _ in range(2):  # It may have been killed while it was idle.
            if self._process is None:
                command = (sys.executable, "-P", "-m", __name__, str(self._seconds))
                pipe = asyncio.subprocess.PIPE
                # Its own session, so that Ctrl-C in a terminal leaves it to finish a drain.
                self._process = await asyncio.create_subprocess_exec(
                    *command, stdin=pipe, stdout=pipe, start_new_session=True
                )
            assert self._process.stdin and self._process.stdout
            with contextlib.suppress(OSError, RuntimeError):  # The read tells of a dead process.
                self._process.stdin.write(json.dumps([answer, reply[-MAX_REPLY:]]).encode() + b"\n")
            if line := await self._process.stdout.readline():
                return line.decode().strip()
            status, self._process = await self._process.wait(), None
            if status == -signal.SIGPROF:
                return "timeout"
        raise Failure(
            f"math-verify's process ended with status {status}", phase="scoring", code="exception", retryable=True
        )

    async def aclose(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()


class Checkers:
    """A process starts when first needed, and a second only if the first is busy."""

    def __init__(self, count: int, seconds: float) -> None:
        self._all = [Checker(seconds) for _ in range(count)]
        self._free: asyncio.LifoQueue[Checker] = asyncio.LifoQueue()
        self._checks: set[asyncio.Task[str]] = set()
        for checker in self._all:
            self._free.put_nowait(checker)

    async def check(self, answer: str, reply: str) -> str:
        """One of "equal", "different" and "timeout"."""
        checker = await self._free.get()
        # A task that outlives a cancelled rollout, or the next check would read this one's verdict.
        check = asyncio.create_task(checker.check(answer, reply), context=contextvars.Context())
        self._checks.add(check)
        check.add_done_callback(self._checks.discard)
        check.add_done_callback(lambda _: self._free.put_nowait(checker))
        verdict = await asyncio.shield(check)
        if verdict == "bad_answer":
            raise Failure(
                f"math-verify cannot read the task's answer, {answer!r:.200}", phase="scoring", code="bad_reward"
            )
        return verdict

    async def aclose(self) -> None:
        for check in self._checks:
            check.cancel()
        await asyncio.gather(*self._checks, return_exceptions=True)
        for checker in self._all:
            await checker.aclose()


class _TooSlow(BaseException):
    pass


def _interrupt(*_: Any) -> None:
    raise _TooSlow


def _verdict(answer: str, reply: str) -> str:
    from math_verify import parse, verify

    marked = r"\boxed" in answer or answer.replace(r"\$", "").count("$") >= 2
    try:
        gold = parse(answer if marked else rf"\boxed{{{answer}}}", parsing_timeout=0)
    except _TooSlow:  # The task's fault, which must not score every reply 0.
        gold = None
    if not gold:
        return "bad_answer"
    return "equal" if verify(gold, parse(reply, parsing_timeout=0), timeout_seconds=0) else "different"


def _serve(seconds: float) -> None:
    import logging
    import resource

    out = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own time-outs are off.
    _verdict(r"\frac{1}{2}", "$x + 1$")  # Imports and builds its parsers, off the first reply's clock.
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30, 4 * 2**30))
    signal.signal(signal.SIGVTALRM, _interrupt)
    for line in sys.stdin.buffer:
        # CPU time, not the clock's as in math-verify, so that a busy machine cannot turn a right answer into 0.
        signal.setitimer(signal.ITIMER_PROF, 2 * seconds + 1)  # Kills code that never looks at signals.
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            verdict = _verdict(*json.loads(line))
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        except _TooSlow:
            verdict = "timeout"
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(verdict, file=out)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
