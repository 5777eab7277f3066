"""The worker that owns a sandbox, and the notes that let a sweep remove its sandboxes without any settings."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

DAEMON_LABEL = "rolloutd.daemon"
WORKER_LABEL = "rolloutd.worker"
FOLDER = "sandboxes"


@dataclass(frozen=True, slots=True)
class Owner:
    daemon: str  # unique for each start
    worker: str
    run_dir: Path  # the daemon's private folder

    @property
    def folder(self) -> Path:
        """Where the worker's temporary files go. It is removed when the worker dies."""
        return self.run_dir / self.worker

    @property
    def labels(self) -> dict[str, str]:
        return {DAEMON_LABEL: self.daemon, WORKER_LABEL: self.worker}


def write_note(owner: Owner, runtime: str, data: dict[str, Any]) -> None:
    folder = owner.run_dir / FOLDER
    folder.mkdir(mode=0o700, exist_ok=True)
    name = f"{owner.worker}.{quote(runtime, safe='')}.json"
    draft = owner.run_dir / f".{name}"  # A worker killed while writing must not leave half a note.
    draft.write_text(
        json.dumps({"daemon": owner.daemon, "worker": owner.worker, "runtime": runtime, "data": data}), "utf-8"
    )
    draft.replace(folder / name)


def find_notes(run_dir: Path, worker: str | None) -> list[Path]:
    prefix = "" if worker is None else f"{worker}."
    return sorted(path for path in (run_dir / FOLDER).glob("*.json") if path.name.startswith(prefix))


def read_note(path: Path) -> tuple[Owner, str, dict[str, Any]]:
    """What `write_note` was given."""
    fields = json.loads(path.read_bytes())
    return Owner(fields["daemon"], fields["worker"], path.parent.parent), fields["runtime"], fields["data"]
