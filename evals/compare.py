"""Two runs, paired by task. Pairing takes the tasks' difficulty out of the standard error."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Struct

from ..protocol.errors import SetupError
from .folder import Folder
from .plan import Plan, env_differences, sampling_differences
from .rows import distinct_lines
from .summary import UNNAMED, Mean

MOVES_KEPT = 200
TOLERANCE = 1e-9  # Means of the same rewards in another order differ by less.


class Side(Struct, kw_only=True):
    """One run's figures. Each mean is over the paired tasks, which count equally."""

    folder: str
    env: str
    model: str
    toy: bool
    mean_reward: float
    rewards: dict[str, float]  # Over the paired tasks at which both runs have that reward.
    chats: dict[str, float]  # Likewise, of each named chat.
    truncated_share: float
    output_tokens: float
    errors: int  # Rollouts, in the whole run.
    unpaired: int  # Tasks with a score here and none in the other run.


class Move(Struct):
    task_idx: int
    a: float
    b: float


class Comparison(Struct, kw_only=True):
    a: Side
    b: Side
    tasks: int  # With a score in both.
    difference: float  # B less A.
    standard_error: float | None  # None for one task.
    rose: int
    fell: int
    unchanged: int
    moves: list[Move]  # The largest first.
    changes: list[str]  # What differs between the two runs' settings.


@dataclass(slots=True)
class _Task:
    """Means over one task's scored rollouts."""

    reward: Mean = field(default_factory=Mean)
    truncated: Mean = field(default_factory=Mean)
    output_tokens: Mean = field(default_factory=Mean)
    rewards: defaultdict[str, Mean] = field(default_factory=lambda: defaultdict(Mean))
    chats: defaultdict[str, Mean] = field(default_factory=lambda: defaultdict(Mean))


class SavedRun:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.plan = folder, folder.read_plan()
        self.errors = 0
        self.tasks: defaultdict[int, _Task] = defaultdict(_Task)
        for _, row in distinct_lines(folder.results, self.plan):
            self.errors += row.error is not None
            if row.error is None and row.reward is not None and math.isfinite(row.reward):
                task = self.tasks[row.task_idx]
                task.reward.add(row.reward)
                task.truncated.add(row.truncated)
                task.output_tokens.add(row.usage.output_tokens)
                for name, score in row.rewards.items():
                    task.rewards[name].add(score)
                for name, chat in row.chats.items():
                    task.chats[name or UNNAMED].add(chat.reward)


def compare(a: SavedRun, b: SavedRun, *, allow_changed_tasks: bool = False) -> Comparison:
    if _tasks_of(a.plan) != _tasks_of(b.plan) and not allow_changed_tasks:
        raise SetupError(
            f"the runs have different tasks: {a.plan.env.name} with fingerprint {_tasks_of(a.plan)[:12]}, and "
            f"{b.plan.env.name} with {_tasks_of(b.plan)[:12]}. Run both on the same tasks. If each task kept its "
            "place, as when an answer is corrected, add --allow-changed-tasks."
        )
    if not (paired := sorted(a.tasks.keys() & b.tasks.keys())):
        raise SetupError(
            f"no task has a score in both runs: {len(a.tasks)} have one in A, and {len(b.tasks)} different tasks in B. "
            "Give both the same -n and --shuffle, and resume a run that has errors."
        )
    pairs = [Move(task, _value(a.tasks[task].reward), _value(b.tasks[task].reward)) for task in paired]
    differences = [pair.b - pair.a for pair in pairs]
    moves = sorted((pair for pair in pairs if abs(pair.b - pair.a) > TOLERANCE), key=lambda pair: -abs(pair.b - pair.a))
    rose = sum(move.b > move.a for move in moves)
    return Comparison(
        a=_side(a, b, paired),
        b=_side(b, a, paired),
        tasks=len(paired),
        difference=statistics.fmean(differences),
        standard_error=statistics.stdev(differences) / math.sqrt(len(paired)) if len(paired) > 1 else None,
        rose=rose,
        fell=len(moves) - rose,
        unchanged=len(paired) - len(moves),
        moves=moves[:MOVES_KEPT],
        changes=[*sampling_differences(a.plan, b.plan), *env_differences(a.plan.env, b.plan.env)],
    )


def _tasks_of(plan: Plan) -> str:
    return plan.env.fingerprints.get("tasks") or plan.env.fingerprints.get("code", "")


def _value(mean: Mean) -> float:
    return mean.total / mean.count


def _shared_means(pairs: Iterable[tuple[dict[str, Mean], dict[str, Mean]]]) -> dict[str, float]:
    """For each name, the mean of the first run's means, over the tasks at which both runs have it."""
    means = defaultdict[str, Mean](Mean)
    for own, others in pairs:
        for name, mean in own.items():
            if mean.count and others.get(name, Mean()).count:
                means[name].add(mean.value)
    return {name: _value(mean) for name, mean in means.items()}


def _side(run: SavedRun, other: SavedRun, paired: list[int]) -> Side:
    tasks = [run.tasks[task] for task in paired]
    return Side(
        folder=str(run.folder.path),
        env=run.plan.env.name,
        model=run.plan.model.name,
        toy=run.plan.model.is_toy,
        mean_reward=statistics.fmean(_value(task.reward) for task in tasks),
        rewards=_shared_means((run.tasks[task].rewards, other.tasks[task].rewards) for task in paired),
        chats=_shared_means((run.tasks[task].chats, other.tasks[task].chats) for task in paired),
        truncated_share=statistics.fmean(_value(task.truncated) for task in tasks),
        output_tokens=statistics.fmean(_value(task.output_tokens) for task in tasks),
        errors=run.errors,
        unpaired=len(run.tasks) - len(paired),
    )
