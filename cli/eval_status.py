"""How `eval` and `rescore` end: exit statuses, and signals."""

import asyncio
import errno
import signal
from collections.abc import Coroutine
from contextlib import ExitStack
from typing import Any, NamedTuple

from ..evals.breaker import Stopped
from ..protocol.errors import BadRequest, Forbidden, RolloutdError, SetupError

CLEAN, WITH_ERRORS, MISUSE, STOPPED = 0, 1, 2, 3


class Ending(NamedTuple):
    status: int
    cause: str | None = None  # Why it ended early.


def interrupted(number: signal.Signals = signal.SIGINT) -> Ending:
    return Ending(128 + number, f"interrupted by {number.name}.")


def disk_fault(error: OSError) -> Ending:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return Ending(STOPPED, f"the disk is full, or at a limit ({error.strerror}). Make room, or move the folder.")
    return Ending(STOPPED, f"a file cannot be used: {error}")


def run_to_end(work: Coroutine[Any, Any, int]) -> Ending:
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
        return Ending(asyncio.run(main()))
    except (asyncio.CancelledError, KeyboardInterrupt):
        return interrupted(received[0] if received else signal.SIGINT)
    except (SetupError, BadRequest, Forbidden) as error:
        return Ending(MISUSE, str(error))
    except (Stopped, RolloutdError) as error:
        return Ending(STOPPED, str(error))
    except OSError as error:
        return disk_fault(error)
