"""What the broker counts for one environment. Both `status` and the metrics read it."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ...protocol.link import Totals

SECONDS_BUCKETS = (0.001, 0.01, 0.1, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 900.0, 3600.0)
MAX_CODES = 64  # An environment can make up error codes, and each would be a label.


class Histogram:
    """prometheus-client's own takes two locks for each value, which the path of a request cannot afford."""

    def __init__(self) -> None:
        self.counts = [0] * (len(SECONDS_BUCKETS) + 1)
        self.sum = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(SECONDS_BUCKETS, seconds)] += 1
        self.sum += seconds


@dataclass(slots=True)
class Counters:
    completed: int = 0
    cancelled: int = 0
    retried: int = 0
    dropped: int = 0
    restarts: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    model: Counter[str] = field(default_factory=Counter)  # Retries of calls, and replayed and discarded tokens.
    tool_errors: float = 0.0
    errors: Counter[str] = field(default_factory=Counter)
    refusals: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    totals: Totals = field(default_factory=Totals)
    queue_wait: Histogram = field(default_factory=Histogram)
    duration: Histogram = field(default_factory=Histogram)

    def count_error(self, code: str, rollouts: int = 1) -> None:
        self.errors[code[:64] if code in self.errors or len(self.errors) < MAX_CODES else "other"] += rollouts
