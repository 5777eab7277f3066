"""Whose sandboxes these are."""

from dataclasses import dataclass
from pathlib import Path

DAEMON_LABEL = "rolloutd.daemon"
WORKER_LABEL = "rolloutd.worker"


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
