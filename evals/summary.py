"""A run's figures, from one pass over its results. A rollout with an error counts only as an error."""

import json
import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from ..clients.batches.advantages import centre
from ..protocol.codec import to_json
from ..protocol.trace import TOOL_ERRORS, NamedChat, TraceError
from .folder import Folder, replacing
from .plan import FORMAT, Plan
from .rows import ResultRow, distinct_lines

MAX_CAUSE_LENGTH = 500
MAX_CAUSES = 100
UNNAMED = "(unnamed)"
_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|\w*\d\w*""")  # What differs between two errors of one cause.


class ErrorCount(Struct):
    phase: str
    code: str
    count: int
    cause: str  # The first such error's.


class Summary(Struct, kw_only=True):
    format: int = FORMAT
    env: str
    model: str
    toy: bool
    num_tasks: int
    rollouts_per_task: int
    rollouts: int  # Rows, with errors.
    errors: int
    missing: int
    scored: int
    mean_reward: float | None
    standard_error: float | None
    pass_threshold: float
    pass_at_k: dict[str, float]
    rewards: dict[str, float]
    metrics: dict[str, float]
    groups: int  # Tasks with two or more scored rollouts.
    equal_group_share: float | None
    errors_by_cause: list[ErrorCount]
    truncated: int
    truncated_share: float | None
    stop_conditions: dict[str, int]
    tokens: dict[str, float]
    latency: dict[str, float]
    tool_errors: int = 0  # Tool calls that raised, in the rollouts without an error.
    rollouts_with_tool_errors: int = 0
    reward_counts: dict[str, int] = {}  # The scored rollouts to which each reward applied.
    chats: dict[str, float] = {}  # The mean reward of each named chat.


class Mean:
    def __init__(self) -> None:
        self.count = 0
        self.total = 0.0

    def add(self, value: float | None) -> None:
        if value is not None and math.isfinite(value):
            self.count += 1
            self.total += value

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


class ChatMeans:
    """The mean reward of each named chat, over the rollouts in which it has one."""

    def __init__(self) -> None:
        self._means: defaultdict[str, Mean] = defaultdict(Mean)

    def add(self, chats: Mapping[str, NamedChat]) -> None:
        for name, chat in chats.items():
            self._means[name or UNNAMED].add(chat.reward)

    def values(self) -> dict[str, float]:
        return _means(self._means)


class PlayerSignal:
    """Finds the tasks at which a player's reward differs between rollouts. A zero-sum game's own reward never does."""

    def __init__(self) -> None:
        self.tasks: set[int] = set()
        self._first: dict[tuple[int, str], float] = {}

    def add(self, row: ResultRow) -> None:
        for name, chat in row.chats.items():
            if chat.trained and chat.reward is not None and row.error is None:
                first = self._first.setdefault((row.task_idx, name), chat.reward)
                if any(centre([first, chat.reward])):
                    self.tasks.add(row.task_idx)


class Tally:
    """Takes rows in any order, and holds one float for each."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._scores = array("d", [math.nan]) * plan.rollouts
        self._with_tool_errors = 0
        self._rows = self._truncated = self._input_tokens = self._output_tokens = 0
        self._errors: dict[tuple[str, str, str], ErrorCount] = {}
        self._rewards: defaultdict[str, Mean] = defaultdict(Mean)
        self._metrics: defaultdict[str, Mean] = defaultdict(Mean)
        self._chats = ChatMeans()
        self._signal = PlayerSignal()
        self._stops: Counter[str] = Counter()
        self._latency = Mean()
        self._latencies: Counter[float] = Counter()  # To three digits, which bounds its size.

    def add(self, row: ResultRow) -> None:
        self._rows += 1
        self._input_tokens += row.usage.input_tokens
        self._output_tokens += row.usage.output_tokens
        if row.error:
            self._add_error(row.error)
            return
        if row.reward is not None:
            self._scores[row.slot(self._plan)] = row.reward
        for name, value in row.rewards.items():
            self._rewards[name].add(value)
        for name, value in row.metrics.items():
            self._metrics[name].add(value)
        self._chats.add(row.chats)
        self._signal.add(row)
        self._with_tool_errors += bool(row.metrics.get(TOOL_ERRORS))
        self._truncated += row.truncated
        self._stops[row.stop_condition] += 1
        self._latency.add(row.timings.total)
        self._latencies[float(f"{row.timings.total:.3g}")] += 1

    def _add_error(self, error: TraceError) -> None:
        cause = error.cause[:MAX_CAUSE_LENGTH]
        kind = (error.phase, error.code, _PARTICULARS.sub("", cause))
        if kind not in self._errors and len(self._errors) >= MAX_CAUSES:
            cause = "other causes"
            kind = (error.phase, error.code, cause)
        self._errors.setdefault(kind, ErrorCount(error.phase, error.code, 0, cause)).count += 1

    def _groups(self) -> Iterator[tuple[int, list[float]]]:
        """Each task's place in the plan, and its scores."""
        size = self._plan.rollouts_per_task
        for start in range(0, len(self._scores), size):
            if group := [score for score in self._scores[start : start + size] if math.isfinite(score)]:
                yield start // size, group

    def summary(self) -> Summary:
        plan = self._plan
        total, with_signal = 0.0, set(map(plan.place_of, self._signal.tasks))
        scored = groups = equal = 0
        outcomes: Counter[tuple[int, int]] = Counter()
        for place, group in self._groups():
            total += sum(group)
            scored += len(group)
            # Weights such as 0.7, 0.2 and 0.1 sum to a hair under 1.
            outcomes[len(group), sum(score >= plan.pass_threshold - 1e-9 for score in group)] += 1
            if len(group) > 1:
                groups += 1
                equal += not (any(centre([min(group), max(group)])) or place in with_signal)
        errors = sum(error.count for error in self._errors.values())
        finished = self._rows - errors
        metrics, tool_errors = _means(self._metrics), self._metrics.get(TOOL_ERRORS, Mean()).total
        if tool_errors:  # A rollout without this metric had none, and counts in its mean.
            metrics[TOOL_ERRORS] = tool_errors / finished
        scores = (group for _, group in self._groups())
        return Summary(
            env=plan.env.name,
            model=plan.model.name,
            toy=plan.model.is_toy,
            num_tasks=plan.num_tasks,
            rollouts_per_task=plan.rollouts_per_task,
            rollouts=self._rows,
            errors=errors,
            missing=plan.rollouts - self._rows,
            scored=scored,
            mean_reward=total / scored if scored else None,
            standard_error=clustered_standard_error(scores, total / scored) if scored else None,
            pass_threshold=plan.pass_threshold,
            pass_at_k=pass_at_k(outcomes),
            rewards=_means(self._rewards),
            metrics=metrics,
            groups=groups,
            equal_group_share=equal / groups if groups else None,
            errors_by_cause=sorted(self._errors.values(), key=lambda error: -error.count),
            truncated=self._truncated,
            truncated_share=self._truncated / finished if finished else None,
            stop_conditions=dict(self._stops.most_common()),
            tokens={
                "input": self._input_tokens,
                "output": self._output_tokens,
                "mean_input": self._input_tokens / max(self._rows, 1),
                "mean_output": self._output_tokens / max(self._rows, 1),
            },
            latency=_means({"mean": self._latency}) | _percentiles(self._latencies),
            tool_errors=round(tool_errors),
            rollouts_with_tool_errors=self._with_tool_errors,
            reward_counts={name: mean.count for name, mean in self._rewards.items()},
            chats=self._chats.values(),
        )


def clustered_standard_error(groups: Iterator[list[float]], mean: float) -> float | None:
    """Rollouts of one task resemble each other, so the task is the unit that was sampled."""
    tasks = count = 0
    squares = 0.0
    for group in groups:
        residual = sum(group) - mean * len(group)
        squares += residual * residual
        tasks += 1
        count += len(group)
    return math.sqrt(squares * tasks / (tasks - 1)) / count if tasks > 1 else None


def pass_at_k(outcomes: Counter[tuple[int, int]]) -> dict[str, float]:
    """The unbiased estimate, over tasks with at least k scores. `outcomes` counts tasks by (scored, passed)."""
    if not outcomes:
        return {}
    most = max(scored for scored, _ in outcomes)
    estimates = {}
    for k in sorted({most, *(2**power for power in range(most.bit_length()))}):
        eligible = [(n, passed, tasks) for (n, passed), tasks in outcomes.items() if n >= k]
        solved = sum(tasks * (1 - math.comb(n - passed, k) / math.comb(n, k)) for n, passed, tasks in eligible)
        estimates[str(k)] = solved / sum(tasks for _, _, tasks in eligible)
    return estimates


def _means(means: dict[str, Mean]) -> dict[str, float]:
    return {name: mean.value for name, mean in means.items() if mean.value is not None}


def _percentiles(counts: Counter[float]) -> dict[str, float]:
    found: dict[str, float] = {}
    seen, total = 0, counts.total()
    for value in sorted(counts):
        seen += counts[value]
        for name, percent in (("p50", 50), ("p90", 90), ("p99", 99), ("max", 100)):
            if seen * 100 >= percent * total:
                found.setdefault(name, value)
    return found


def summarize(folder: Folder, plan: Plan) -> Summary:
    tally = Tally(plan)
    for _, row in distinct_lines(folder.results, plan):
        tally.add(row)
    return tally.summary()


def write_report(folder: Folder, name: str, report: Any) -> None:
    text = json.dumps(json.loads(to_json(report)), indent=2)
    with replacing(folder.path / name) as file:
        file.write(f"{text}\n".encode())
