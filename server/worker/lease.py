"""Ends a worker on another machine by the time that the broker gives its work to another."""

import faulthandler
import time
from collections.abc import Callable
from pathlib import Path

import zmq

from ...system.sockets import Channel
from ..rundir import crash_file
from .spec import WorkerSpec

LEASE_RAN_OUT = "Timeout ("  # How faulthandler's report starts.


def leaving_file(run_dir: Path) -> Path:
    """While it exists, this machine's workers ask to be drained."""
    return run_dir / "private" / "leaving"


class Tether:
    def __init__(self, spec: WorkerSpec, worker: str, dealer: zmq.Socket, on_closed: Callable[[], None]) -> None:
        """`dealer` is not connected yet."""
        self.accepted = False
        self._leaving = leaving_file(spec.run_dir)
        self._last_words = crash_file(spec.run_dir, worker).open("a")
        # A reconnect would lose the messages in flight, and both ends would wait for them. A new worker joins instead.
        dealer.reconnect_ivl = -1
        monitor = dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._monitor = Channel(monitor, lambda _: on_closed())
        self._first_lease = spec.env.stall_timeout

    @property
    def leaving(self) -> str | None:
        return "its machine is leaving the pool" if self._leaving.exists() else None

    def start(self) -> None:
        """Call at the hello. The environment's setup() comes before it, and may be slow."""
        self._exit_after(self._first_lease)

    def renew(self, until: float) -> None:
        self.accepted = True
        self._exit_after(until - time.monotonic())

    def _exit_after(self, seconds: float) -> None:
        # This timer's thread needs neither the event loop nor the GIL. The template then kills our descendants.
        faulthandler.dump_traceback_later(max(seconds, 0.001), exit=True, file=self._last_words)
