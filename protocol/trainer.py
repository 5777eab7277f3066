"""What a client has said with `pause` and `resume`, as the rollouts of one worker see it."""

import asyncio

from .clock import Clock
from .messages import PolicyState


class TrainerState:
    def __init__(self) -> None:
        self.policy: PolicyState | None = None  # None until the client has paused or resumed.
        self.paused = False
        self.changes = 0  # Counts pauses and new versions, either of which explains an aborted call.
        self.clock = Clock()  # Stands still during a pause. Deadlines are on it.
        self._calls = 0
        self._changed: asyncio.Event | None = None

    def update(self, policy: PolicyState) -> None:
        if policy != self.policy:
            if policy.paused != self.paused:
                self.clock.stop() if policy.paused else self.clock.start()
            self.policy, self.paused = policy, policy.paused
            self.changes += 1
            self._announce()

    def call_began(self) -> None:
        self._calls += 1

    def call_ended(self) -> None:
        self._calls -= 1
        if self.paused and not self._calls:
            self._announce()

    async def wait_until_resumed(self) -> None:
        while self.paused:
            await self._next_change()

    async def wait_for_calls(self) -> None:
        """Wait until no model call is in flight, or the pause has ended."""
        while self.paused and self._calls:
            await self._next_change()

    async def _next_change(self) -> None:
        self._changed = self._changed or asyncio.Event()
        await self._changed.wait()

    def _announce(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None
