"""When a worker collects cyclic garbage.

Python does after every 700 new objects, and so walks those of waiting rollouts again and again. With a threshold that
grows with the requests, a burst of them sets off no collection.
"""

import gc

THRESHOLD, THRESHOLD_PER_REQUEST = 10_000, 250  # A waiting rollout holds about 200 objects.
# A few objects can hold many bytes, so Python's own threshold applies for one beat in every so many.
PYTHONS_THRESHOLD, BEATS = 700, 60


class CollectorTuner:
    def __init__(self) -> None:
        self._peak = self._beats = 0  # Both since Python's threshold last applied.

    def note_load(self, requests: int) -> None:
        if requests > self._peak and self._beats < BEATS:
            self._peak = requests
            _set_threshold(THRESHOLD + THRESHOLD_PER_REQUEST * requests)

    def on_beat(self, requests: int) -> None:
        self._beats += 1
        if self._beats == BEATS:
            _set_threshold(PYTHONS_THRESHOLD)
        elif self._beats > BEATS:
            self._peak = self._beats = 0
            self.note_load(requests)


def _set_threshold(objects: int) -> None:
    gc.set_threshold(objects, 1, 1)  # The older generations come round sooner, or they would keep garbage for hours.
