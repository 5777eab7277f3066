"""Sums over ended rollouts, by tool and by reward. A worker sends them with each beat, and the broker adds them up."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ...protocol.link import Totals
from ...protocol.trace import Timings
from ...protocol.wording import printable

MAX_LABELS = 64  # Of one metric, for one environment. Tasks can bring tools of their own, and each would be a label.
MAX_LABEL_LENGTH = 64
OTHER = "other"

Outcome = tuple[Timings, float | None, dict[str, float], bool]  # With a trace's reward, rewards and truncated.


def sum_outcomes(outcomes: Iterable[Outcome]) -> Totals:
    """It runs for every rollout, and so calls no Python function for one."""
    totals = Totals()
    tools, times, sums, counts = totals.tool_seconds, totals.reward_seconds, totals.reward_sums, totals.reward_counts
    for timings, reward, rewards, truncated in outcomes:
        for name, seconds in timings.by_tool.items():
            tools[name] = tools.get(name, 0.0) + seconds
        for name, seconds in timings.by_reward.items():
            times[name] = times.get(name, 0.0) + seconds
        if reward is not None:
            totals.scored += 1
            totals.reward += reward
            totals.truncated += bool(truncated)
            for name, score in rewards.items():
                if isinstance(score, int | float) and -math.inf < score < math.inf:  # Environments can write here.
                    sums[name], counts[name] = sums.get(name, 0.0) + score, counts.get(name, 0) + 1
    add_totals(bounded := Totals(), totals)
    return bounded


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
