"""Removing the sandboxes of a dead worker or daemon."""

from pathlib import Path

from .errors import SandboxError
from .notes import find_notes, read_note
from .registry import find_runtime


async def sweep(run_dir: Path, worker: str | None = None) -> int:
    """Remove and count what one worker left, or with None all of them. Raises if anything may remain."""
    removed = 0
    faults: list[str] = []
    for path in find_notes(run_dir, worker):
        try:
            note = read_note(path)
            removed += await find_runtime(note.runtime).sweep(note.owner, note.data)
        except Exception as error:  # One service being down must not spare the others' sandboxes.
            if path.exists():  # Otherwise another sweep has done the work.
                faults.append(f"{path.name}: {error}")
        else:
            path.unlink(missing_ok=True)
    if faults:
        raise SandboxError(f"sandboxes may remain, and the next start will try again. {'; '.join(faults)}")
    return removed
