"""A program that removes a dead worker's or daemon's sandboxes: `sweeper RUN_DIR WORKER PARENT`."""

import asyncio
import signal
import sys
from pathlib import Path

from ..pool.processes import signal_on_parent_death
from ..protocol.errors import RolloutdError
from ..runtimes.sweep import sweep

if __name__ == "__main__":
    signal_on_parent_death(signal.SIGKILL, int(sys.argv[3]))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        print(asyncio.run(sweep(Path(sys.argv[1]), sys.argv[2] or None)))
    except RolloutdError as error:
        sys.exit(str(error))
