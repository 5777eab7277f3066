"""Sums over ended rollouts, by tool and by reward. A worker sends them with each beat, and the broker adds them up."""

import math
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from ...protocol.link import Totals
from ...protocol.trace import TOOL_ERRORS, Timings, Trace
from ...protocol.wording import printable

MAX_LABELS = 64  # Of one metric, for one environment. Tasks can bring tools of their own, and each would be a label.
MAX_LABEL_LENGTH = 64
OTHER = "other"
_PHASES = ("model", "tools", "sandbox", "scoring", "total")


class Tally:
    """A worker's sums over the rollouts that have ended since its last beat."""

    def __init__(self) -> None:
        self.input_tokens = self.output_tokens = 0
        self.tool_errors = 0.0
        self._timings: list[Timings] = []
        self._totals = Totals()

    def add(self, trace: Trace) -> None:
        self.input_tokens += trace.usage.input_tokens
        self.output_tokens += trace.usage.output_tokens
        self.tool_errors += max(0.0, trace.metrics.get(TOOL_ERRORS) or 0.0)
        self._timings.append(trace.timings)
        if trace.reward is not None:
            totals = self._totals
            totals.scored += 1
            totals.reward += trace.reward
            totals.truncated += bool(trace.truncated)
            sums, counts = totals.reward_sums, totals.reward_counts
            for name, score in trace.rewards.items():
                if isinstance(score, (int, float)) and -math.inf < score < math.inf:  # Environments can write here.
                    sums[name], counts[name] = sums.get(name, 0.0) + score, counts.get(name, 0) + 1

    def seconds(self) -> dict[str, float]:
        return {phase: sum(map(attrgetter(phase), self._timings)) for phase in _PHASES}

    def totals(self) -> Totals | None:
        """With labels that are printable, and bounded in number."""
        if not self._timings:
            return None
        add_totals(totals := Totals(), self._totals)
        for timings in self._timings:
            _add_labelled(totals.tool_seconds, timings.by_tool)
            _add_labelled(totals.reward_seconds, timings.by_reward)
        return totals


def add_totals(totals: Totals, more: Totals) -> None:
    totals.scored += more.scored
    totals.reward += float(more.reward)
    totals.truncated += more.truncated
    for field in ("tool_seconds", "reward_seconds", "reward_sums", "reward_counts"):
        _add_labelled(getattr(totals, field), getattr(more, field))


def _add_labelled(sums: dict[str, float], more: Mapping[Any, float]) -> None:
    for name, value in more.items():
        label = name if name in sums else printable(str(name))[:MAX_LABEL_LENGTH]
        if label not in sums and len(sums) >= MAX_LABELS:
            label = OTHER
        sums[label] = sums.get(label, 0.0) + float(value)
