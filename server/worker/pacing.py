"""A worker's link, which takes up new work at the pace at which old work ends."""

from ...system.sockets import Dealer, Frames

LEAST_ORDERS = 16  # In a turn of the event loop.


class PacedLink(Dealer):
    """In each turn of the event loop, it reads one more order for each report that it has sent.

    With a small fixed number, a burst of answers would hold up the new rollouts, and the engine would run dry. With a
    large one, a burst of rollouts would take each step together, and none would reach the engine until all did.
    """

    _reports = 0

    def send(self, frames: Frames) -> None:
        self._reports += 1
        super().send(frames)

    def read(self, limit: int = LEAST_ORDERS) -> None:
        reports, self._reports = self._reports, 0
        super().read(limit + reports)
