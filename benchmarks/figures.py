"""A measured figure, its goal, and the table of them."""

from dataclasses import dataclass
from statistics import median

# How many of each unit make a second, a byte or a whole.
UNITS = {"s": 1, "ms": 1e3, "µs": 1e6, "MB": 1e-6, "KB": 1e-3, "%": 100}


class WrongWork(Exception):
    """What was timed is not what was asked for, so the figure would mean nothing."""


def require(condition: object, problem: str, *evidence: object) -> None:
    if not condition:
        raise WrongWork(": ".join([problem, *(f"{each!r:.2000}" for each in evidence)]))


@dataclass(frozen=True)
class Goal:
    words: str  # With a place for the number.
    number: float
    is_ceiling: bool


def times_less(number: float) -> Goal:
    return Goal("{:g}× less", number, False)


def within(number: float) -> Goal:
    return Goal("within {:g}×", number, True)


def at_least(number: float) -> Goal:
    return Goal("at least {:g}", number, False)


def at_most(number: float) -> Goal:
    return Goal("at most {:g}", number, True)


@dataclass
class Figure:
    measure: str
    unit: str
    ours: list[float]
    goal: Goal | None = None  # For the ratio of the medians, or without a peer for our median in `unit`.
    peer: str = ""
    theirs: list[float] | None = None

    @property
    def reached(self) -> float:
        if not self.theirs:
            return median(self.ours) * UNITS[self.unit]
        ratio = median(self.theirs) / median(self.ours)
        return ratio if self.is_saving else 1 / ratio

    @property
    def is_saving(self) -> bool:
        """Whether the ratio says how many times less ours is, and not how many times as much."""
        if self.goal:
            return bool(self.theirs) and not self.goal.is_ceiling
        return bool(self.theirs) and median(self.theirs) > median(self.ours)

    @property
    def met(self) -> bool | None:
        if self.goal is None:
            return None
        return self.reached <= self.goal.number if self.goal.is_ceiling else self.reached >= self.goal.number

    @property
    def ratio(self) -> str:
        return f"{digits(self.reached)}×{' less' if self.is_saving else ' as much'}" if self.theirs else ""

    def cells(self) -> list[str]:
        theirs = f"{self.peer}: {self._spread(self.theirs)}" if self.theirs else ""
        goal = self.goal.words.format(self.goal.number) + ("" if theirs else f" {self.unit}") if self.goal else ""
        verdict = {True: "met", False: "**missed**", None: ""}[self.met]
        return [self.measure, self._spread(self.ours), theirs, self.ratio, goal, verdict]

    def _spread(self, samples: list[float]) -> str:
        middle, low, high = (digits(pick(samples) * UNITS[self.unit]) for pick in (median, min, max))
        return f"{middle} {self.unit} ({low} to {high})"


def digits(value: float) -> str:
    """Three that count, and no exponent."""
    return f"{value:,.{0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2}f}"


TABLE_HEAD = "| measure | rolloutd | compared with | ratio | goal | |\n|---|---|---|---|---|---|"


def table_row(figure: Figure) -> str:
    return f"| {' | '.join(figure.cells())} |"
