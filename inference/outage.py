"""An endpoint's run of faults, and the queue in which a worker's calls wait for the endpoint to return."""

import asyncio
import random
from collections import deque
from time import monotonic

from ..protocol.status import OutageStatus
from .faults import ModelFailure

FAULTS_IN_A_ROW = 3  # Fewer are one call's bad luck, and hold up no other call.
LONGEST_PAUSE = 1.0  # Seconds between two tries of an endpoint that is down.
RAMP_SECONDS = 0.1
RAMP_STEP = 16  # The calls let through at once double up to this many, and then grow by this many.
RECENT = 5.0  # Seconds for which a fault speaks for an endpoint that nobody has tried since.
MOVE_AFTER = 15.0  # Seconds of refusals. A weight update is shorter, and hits every engine alike.

# Jitter must not draw from the global generator, which an environment may have seeded.
jitter = random.SystemRandom()


class Outage:
    """While the endpoint fails, one call at a time tries it. When the faults stop, the rest follow in growing waves.

    A fault comes at once, while an answer can take minutes. So the waves wait only for the absence of a fault.
    """

    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint
        self.waiting = 0  # Calls in the queue, or between two tries.
        self.fault: ModelFailure | None = None
        self._in_a_row = 0
        self._since = self._failed_at = self._next_try = 0.0
        self._wave = 1
        self._queue: deque[asyncio.Future[None]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def down(self) -> bool:
        return self._in_a_row >= FAULTS_IN_A_ROW

    @property
    def holds_calls(self) -> bool:
        return self.down or bool(self._queue)

    @property
    def over(self) -> bool:
        return not self.waiting and (not self._in_a_row or monotonic() - self._failed_at > 2 * RECENT)

    @property
    def engine_is_dead(self) -> bool:
        """Whether rollouts should move to another engine."""
        if not (self._in_a_row and self.fault and monotonic() - self._failed_at < RECENT):
            return False
        return self.fault.code == "model_unreachable" or (self.down and self._failed_at - self._since > MOVE_AFTER)

    def status(self) -> OutageStatus | None:
        now = monotonic()
        if self.down and (self.waiting or now - self._failed_at < 2 * LONGEST_PAUSE):
            return OutageStatus(self.endpoint, now - self._since, self.waiting, str(self.fault)[:300])
        return None

    def note_fault(self, fault: ModelFailure) -> None:
        now = self._failed_at = monotonic()
        self._since = self._since if self._in_a_row else now
        self._in_a_row += 1
        self.fault = fault
        if self.down:
            pause = min(RAMP_SECONDS + (now - self._since) / 4, LONGEST_PAUSE) * jitter.uniform(0.5, 1)
            self._wave, self._next_try = 1, max(self._next_try, now + fault.retry_after + pause)

    def note_answer(self) -> None:
        self._in_a_row = 0

    async def wait_for_turn(self) -> None:
        self._queue.append(turn := asyncio.get_running_loop().create_future())
        if self._timer is None:
            self._let_through()
        await turn

    def _let_through(self) -> None:
        self._timer = None
        if (wait := self._next_try - monotonic()) <= 0.001:
            room, wait = self._wave, RAMP_SECONDS
            while room and self._queue:
                if not (turn := self._queue.popleft()).done():
                    turn.set_result(None)
                    room -= 1
            self._wave += min(self._wave - room, RAMP_STEP)
            self._next_try = monotonic() + wait
        if self._queue:
            self._timer = asyncio.get_running_loop().call_later(wait, self._let_through)
