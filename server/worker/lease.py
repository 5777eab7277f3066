"""The lease of a worker on another machine, which ends the worker by the time that the broker gives its work away."""

import faulthandler
import time

from ..config import WorkerSpec
from ..worker_files import lease_file, leaving_file


class Lease:
    def __init__(self, spec: WorkerSpec, worker: str) -> None:
        self.accepted = False
        self._leaving = leaving_file(spec.run_dir)
        self._stacks = lease_file(spec.run_dir, worker).open("w")
        self._first_term = spec.env.stall_timeout

    @property
    def leaving(self) -> str | None:
        return "its machine is leaving the pool" if self._leaving.exists() else None

    def start(self) -> None:
        """Call at the hello. The environment's setup() comes before it, and may be slow."""
        self._exit_after(self._first_term)

    def renew(self, until: float) -> None:
        self.accepted = True
        self._exit_after(until - time.monotonic())

    def _exit_after(self, seconds: float) -> None:
        # This timer's thread needs neither the event loop nor the GIL. The template then kills our descendants.
        faulthandler.dump_traceback_later(max(seconds, 0.001), exit=True, file=self._stacks)
