"""Writes groups on a thread, so that a disk cannot stall the broker. What cannot be written is counted and reported."""

import threading
import time
from collections import deque

import structlog

from ...protocol.status import RecordingStatus
from ..observe.logs import Throttle
from .segments import Segments

log = structlog.get_logger()

MAX_WAITING_BYTES = 128 * 2**20
GATHER_SECONDS = 0.05  # One write for all that came meanwhile. Also what `kill -9` can take.
SLOW_SECONDS = 5.0


class Writer:
    """Each counter is changed by one thread alone, so there is no lock that the broker could wait for."""

    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._waiting: deque[tuple[bytes, int]] = deque()  # A group's lines, and how many they are.
        self._throttle = Throttle(lines=1, seconds=60)
        self._closing = False
        # The broker's.
        self._queued_bytes = self._queued = self._refused = 0
        # The thread's.
        self._settled_bytes = self._written = self._failed = 0
        self._fault: str | None = None
        self._writing_since: float | None = None
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="recording", daemon=True)
        self._thread.start()

    def add(self, lines: bytes, rollouts: int) -> None:
        backlog = self._queued_bytes - self._settled_bytes
        if len(lines) > self._segments.max_bytes:
            self.lose(rollouts, f"a group of {len(lines):,} bytes is larger than record_max_bytes")
        elif backlog and backlog + len(lines) > MAX_WAITING_BYTES:
            self.lose(rollouts, "the disk is too slow. Use a faster one, or lower --record-share")
        else:
            self._queued_bytes += len(lines)
            self._queued += rollouts
            self._waiting.append((lines, rollouts))
            if not self._wake.is_set():
                self._wake.set()

    def lose(self, rollouts: int, cause: str) -> None:
        self._refused += rollouts
        self._throttle.warning("rollouts are missing from the recording", lost=self.status().lost, cause=cause)

    def watch(self) -> None:
        """Log a write that hangs, which the thread cannot."""
        if stall := self._stall():
            self._throttle.warning("the recording is held up", cause=stall)

    def status(self) -> RecordingStatus:
        return RecordingStatus(
            folder=str(self._segments.folder),
            recorded=self._written,
            waiting=self._queued - self._written - self._failed,
            lost=self._refused + self._failed,
            bytes=self._segments.size,
            problem=self._stall() or self._fault,
        )

    def close(self) -> None:
        """Write what waits, unless the disk hangs."""
        self._closing = True
        self._wake.set()
        while self._thread.is_alive() and not self._stall():
            self._thread.join(0.1)
        status = self.status()
        if lost := status.lost + status.waiting:
            log.warning("the recording is incomplete", recorded=status.recorded, lost=lost, cause=status.problem)
        self._segments.close()

    def _stall(self) -> str | None:
        since = self._writing_since
        seconds = 0.0 if since is None else time.monotonic() - since
        return f"the disk is slow: a write has taken {seconds:.0f} s so far" if seconds > SLOW_SECONDS else None

    def _run(self) -> None:
        while self._waiting or not self._closing:
            if not self._closing:
                self._wake.wait()
                time.sleep(GATHER_SECONDS)
                self._wake.clear()
            while self._waiting:
                self._write(*self._take())

    def _take(self) -> tuple[bytes, int]:
        """The oldest groups that wait: one, or as many as fit a segment."""
        groups = [self._waiting.popleft()]
        room = self._segments.segment_bytes - len(groups[0][0])
        while self._waiting and (room := room - len(self._waiting[0][0])) >= 0:
            groups.append(self._waiting.popleft())
        return b"".join([lines for lines, _ in groups]), sum(rollouts for _, rollouts in groups)

    def _write(self, data: bytes, rollouts: int) -> None:
        self._writing_since = time.monotonic()
        try:
            self._segments.append(data)
        except OSError as error:
            self._failed += rollouts
            self._fault = f"cannot write to {self._segments.folder}: {error.strerror}"
            self._throttle.warning("the recording fails; rollouts go on", lost=self.status().lost, cause=self._fault)
        else:
            self._written += rollouts
            self._fault = None
        self._settled_bytes += len(data)
        self._writing_since = None
