"""How `eval` and `rescore` end: exit statuses, and signals."""

import asyncio
import errno
import signal
from collections.abc import Coroutine
from typing import Any, NamedTuple

from ..evals.breaker import Stopped
from ..protocol.errors import BadRequest, Forbidden, RolloutdError, SetupError

CLEAN, WITH_ERRORS, MISUSE, STOPPED = 0, 1, 2, 3


class Ending(NamedTuple):
    status: int
    cause: str | None = None  # Why it ended early.


def disk_fault(error: OSError) -> Ending:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return Ending(STOPPED, f"the disk is full, or at a limit ({error.strerror}). Make room, or move the folder.")
    return Ending(STOPPED, f"a file cannot be used: {error}")


def run_to_end(work: Coroutine[Any, Any, int]) -> Ending:
    """Ctrl-C, SIGTERM and SIGHUP cancel `work` between two writes, and let it clean up."""
    received: list[signal.Signals] = []

    async def main() -> int:
        task = asyncio.create_task(work)

        def interrupt(number: signal.Signals) -> None:
            received.append(number)
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
        return await task

    try:
        return Ending(asyncio.run(main()))
    except asyncio.CancelledError:
        return Ending(128 + received[0], f"interrupted by {received[0].name}.")
    except (SetupError, BadRequest, Forbidden) as error:
        return Ending(MISUSE, str(error))
    except (Stopped, RolloutdError) as error:
        return Ending(STOPPED, str(error))
    except OSError as error:
        return disk_fault(error)
