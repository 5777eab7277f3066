"""A program that removes the sandboxes of dead workers, or of a whole daemon: `sweeper RUN_DIR PARENT [WORKER...]`."""

import asyncio
import signal
import sys
from pathlib import Path

from ..protocol.errors import RolloutdError
from ..runtimes.sweep import sweep
from ..system.linux import signal_on_parent_death


async def _sweep_all(run_dir: Path, workers: list[str]) -> None:
    removed, faults = 0, []
    for worker in workers or [None]:
        try:
            removed += await sweep(run_dir, worker)
        except RolloutdError as error:
            faults.append(str(error))
    if faults:
        sys.exit("\n".join(faults))
    print(removed)


if __name__ == "__main__":
    signal_on_parent_death(signal.SIGKILL, int(sys.argv[2]))
    asyncio.run(_sweep_all(Path(sys.argv[1]), sys.argv[3:]))
