"""What `eval` and `rescore` report: progress on stderr, the summary on stdout, and an exit status."""

import asyncio
import errno
import os
import signal
import sys
import time
from collections.abc import Coroutine
from contextlib import ExitStack
from typing import Any, NamedTuple, TextIO

from tqdm import tqdm

from ..evals.breaker import ADVICE, Stopped
from ..evals.summary import Mean, Summary
from ..protocol.errors import BadRequest, Forbidden, RolloutdError, SetupError
from ..protocol.trace import Trace
from ..protocol.wording import printable

PLAIN_SECONDS = 10.0
CAUSES_SHOWN = 8
TOY_NOTICE = "The model is a toy, a stand-in that is right some of the time. Its scores measure nothing real."
TOOL_NOTICE = (
    "Warning: a tool raised in nearly every rollout, so these scores may measure a broken tool. "
    "With --log-level info, the daemon's log has the tracebacks."
)
CLEAN, WITH_ERRORS, MISUSE, STOPPED = 0, 1, 2, 3


def _print(text: str, stream: TextIO) -> None:
    text = printable(text).encode(stream.encoding, "backslashreplace").decode(stream.encoding)
    try:
        print(text, file=stream, flush=True)
    except OSError:  # A closed pipe, or a log on the disk that just filled, must not end the run or hide its status.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def say(text: str) -> None:
    _print(text, sys.stdout)


def note(text: str) -> None:
    _print(text, sys.stderr)


class Progress:
    """A bar on a terminal, and a line now and then elsewhere."""

    def __init__(self, total: int, done: int = 0, mean: Mean | None = None) -> None:
        self._total = total
        self._done = self._done_before = done
        self._failed = 0
        self._mean = mean or Mean()
        self._started = self._printed = time.monotonic()
        self._bar = None
        if sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = tqdm(
                desc=self._line(), total=total, initial=done, bar_format=layout, dynamic_ncols=True, miniters=1
            )

    def add(self, trace: Trace) -> None:
        self._done += 1
        self._failed += trace.error is not None
        self._mean.add(trace.reward)
        if self._bar is not None:
            self._bar.set_description_str(self._line(), refresh=False)
            self._bar.update()
        elif self._done < self._total and (
            self._done == self._done_before + 1 or time.monotonic() - self._printed >= PLAIN_SECONDS
        ):
            self._printed = time.monotonic()
            note(self._line())

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        else:
            note(self._line())

    def _line(self) -> str:
        left = "?"
        if fresh := self._done - self._done_before:
            left = tqdm.format_interval((time.monotonic() - self._started) / fresh * (self._total - self._done))
        return f"{self._done}/{self._total} done, {self._failed} failed, mean {figure(self._mean.value)}, {left} left"


def figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def print_table(rows: list[tuple[str, str]]) -> None:
    width = min(max(len(name) for name, _ in rows), 30)
    for name, value in rows:
        say(f"  {name:<{width}}  {value}".replace("\n", "\\n"))


def print_summary(summary: Summary) -> None:
    s = summary
    say(f"\n{s.env} with {s.model}: {_counted(s.num_tasks, 'task')} x {_counted(s.rollouts_per_task, 'rollout')}")
    missing = f", {s.missing} missing" if s.missing else ""
    rows = [("rollouts", f"{s.rollouts} ({s.scored} scored, {s.errors} with errors{missing})")]
    spread = "" if s.standard_error is None else f" +/- {s.standard_error:.3f} (standard error, clustered by task)"
    rows.append(("mean reward", figure(s.mean_reward) + spread))
    rows += [(f"pass@{k}", figure(value)) for k, value in s.pass_at_k.items()]
    for name, value in s.rewards.items():
        applied = s.reward_counts.get(name, s.scored)
        rows.append(
            (f"reward {name}", figure(value) + f" (in the {applied} that it applied to)" * (applied < s.scored))
        )
    rows += [(f"chat {name}", figure(value)) for name, value in s.chats.items()]
    rows += [(f"metric {name}", figure(value)) for name, value in s.metrics.items()]
    if s.tool_errors:
        rows.append(("tool errors", f"{s.tool_errors}, in {s.rollouts_with_tool_errors} of {s.scored} scored rollouts"))
    if s.equal_group_share is not None:
        rows.append(("all-equal groups", f"{s.equal_group_share:.1%} of {s.groups}"))
    if s.truncated_share is not None:
        rows.append(("truncated", f"{s.truncated} ({s.truncated_share:.1%})"))
        rows.append(("tokens", f"{s.tokens['mean_input']:.0f} in and {s.tokens['mean_output']:.0f} out, on average"))
    if s.latency:
        rows.append(("latency", ", ".join(f"{name} {value:.3g} s" for name, value in s.latency.items())))
    for error in s.errors_by_cause[:CAUSES_SHOWN]:
        rows.append((f"errors: {error.count}", f"{error.phase} ({error.code}): {error.cause}"))
        if advice := ADVICE.get(error.code):
            rows.append(("", advice))
    if others := s.errors_by_cause[CAUSES_SHOWN:]:
        rows.append((f"errors: {sum(error.count for error in others)}", "of other causes, listed in summary.json"))
    print_table(rows)
    if s.tool_errors and s.rollouts_with_tool_errors >= 0.9 * s.scored:
        say(TOOL_NOTICE)
    if s.toy:
        say(TOY_NOTICE)


class RunEnding(NamedTuple):
    status: int
    cause: str | None = None  # Why it ended early.


def interrupted(number: signal.Signals = signal.SIGINT) -> RunEnding:
    return RunEnding(128 + number, f"interrupted by {number.name}.")


def disk_fault(error: OSError) -> RunEnding:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return RunEnding(STOPPED, f"the disk is full, or at a limit ({error.strerror}). Make room, or move the folder.")
    return RunEnding(STOPPED, f"a file cannot be used: {error}")


def run_to_end(work: Coroutine[Any, Any, int]) -> RunEnding:
    """Ctrl-C, SIGTERM and SIGHUP cancel `work` between two writes. A second one also breaks into a long file scan."""
    received: list[signal.Signals] = []

    async def main() -> int:
        task = asyncio.create_task(work)

        def cancel() -> None:
            # A cancel ends only one wait, and the clean-up has several.
            if task.cancel() and len(received) > 1:
                task.get_loop().call_later(0.05, cancel)

        def interrupt(number: int, _: object) -> None:
            received.append(signal.Signals(number))
            task.get_loop().call_soon_threadsafe(cancel)
            if len(received) > 1:
                raise KeyboardInterrupt

        # Under nohup, SIGHUP is ignored, and must stay so.
        hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        with ExitStack() as handlers:
            for number in (signal.SIGINT, signal.SIGTERM, *hangup):
                handlers.callback(signal.signal, number, signal.signal(number, interrupt))
            return await task

    try:
        return RunEnding(asyncio.run(main()))
    except (asyncio.CancelledError, KeyboardInterrupt):
        return interrupted(received[0] if received else signal.SIGINT)
    except (SetupError, BadRequest, Forbidden) as error:
        return RunEnding(MISUSE, str(error))
    except (Stopped, RolloutdError) as error:
        return RunEnding(STOPPED, str(error))
    except OSError as error:
        return disk_fault(error)
