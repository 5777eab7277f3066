"""Removing the sandboxes of a dead worker or daemon."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from .errors import SandboxError
from .owner import find_notes, read_note
from .runtime import find_runtime

_REMOVALS_AT_ONCE = 8


async def sweep(run_dir: Path, worker: str | None = None) -> int:
    """Remove and count what one worker left, or with None all of them. Raises if anything may remain."""
    removed = 0
    faults: list[str] = []
    for path in find_notes(run_dir, worker):
        try:
            owner, runtime, data = read_note(path)
            removed += await find_runtime(runtime).sweep(owner, data)
        except Exception as error:  # One service being down must not spare the others' sandboxes.
            if path.exists():  # Otherwise another sweep has done the work.
                faults.append(f"{path.name}: {error}")
        else:
            path.unlink(missing_ok=True)
    if faults:
        raise SandboxError(f"sandboxes may remain, and the next start will try again. {'; '.join(faults)}")
    return removed


async def remove_all(find: Callable[[], Awaitable[Iterable[str]]], remove: Callable[[str], Awaitable[None]]) -> int:
    """For a runtime's `sweep`: remove and count the ids that `find` gives. One that fails does not spare the rest."""
    turns = asyncio.Semaphore(_REMOVALS_AT_ONCE)
    removed: set[str] = set()

    async def remove_one(sandbox: str) -> None:
        async with turns:
            await remove(sandbox)
        removed.add(sandbox)

    for pause in (0, 0.5):  # A service finishes a create whose sender has died.
        await asyncio.sleep(pause)
        outcomes = await asyncio.gather(*map(remove_one, set(await find()) - removed), return_exceptions=True)
        if fault := next(filter(None, outcomes), None):
            raise fault
    return len(removed)
