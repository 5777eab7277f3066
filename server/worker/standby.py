"""A thread that answers `inspect` while the worker's event loop is blocked.

The link's socket belongs to the event loop, so the thread opens a connection of its own for as long as the block lasts.
"""

import asyncio
import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable

import zmq

from ...protocol import link
from ...protocol.codec import pack
from ...protocol.keys import ClientKey
from ...protocol.wording import format_stack
from ...system.marker import attempt_on_loop
from ...system.sockets import Dealer
from ..config import WorkerSpec

BLOCKED_AFTER = 2.0  # Seconds since the last beat. They are at most one apart.
ASK_EVERY = 0.25


class Standby:
    """Make it on the event loop's thread."""

    def __init__(self, spec: WorkerSpec, worker: str, describe: Callable[[link.Inspect], link.AttemptState]) -> None:
        self.beat_at = time.monotonic()
        self._spec, self._worker, self._describe = spec, worker, describe
        self._loop_thread = threading.get_ident()
        threading.Thread(target=self._watch, name="rolloutd-standby", daemon=True).start()

    def _watch(self) -> None:
        while True:
            time.sleep(max(ASK_EVERY, self.beat_at + BLOCKED_AFTER - time.monotonic()))
            if time.monotonic() - self.beat_at >= BLOCKED_AFTER:
                with contextlib.suppress(OSError, zmq.ZMQError):  # As when there is no free descriptor.
                    asyncio.run(self._stand_in(self.beat_at))

    async def _stand_in(self, last_beat: float) -> None:
        def on_order(frames: list[zmq.Frame]) -> None:
            if isinstance(order := link.decode_order(frames[0].bytes), link.Inspect):
                state = self._describe(order)
                state.blocked_by, state.blocked_at = attempt_on_loop(), self._stack()
                dealer.send((link.LINK, link.encode(link.Inspected(order.serial)), pack(state)))

        key = ClientKey(**self._spec.key) if self._spec.key else None
        with contextlib.closing(Dealer(self._spec.link, key, "worker.key", on_order, lambda _: None)) as dealer:
            while self.beat_at == last_beat:
                if dealer.connected:
                    dealer.send((link.LINK, link.encode(link.Blocked(self._worker))))
                await asyncio.sleep(ASK_EVERY)

    def _stack(self) -> str:
        innermost = sys._current_frames().get(self._loop_thread)
        frames = [frame for frame, _ in traceback.walk_stack(innermost)][::-1] if innermost else []
        return format_stack(frames)
