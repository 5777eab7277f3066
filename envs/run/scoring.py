"""Runs rewards and metrics, and lets nothing but a finite number through."""

import contextlib
import inspect
import math
from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Real
from typing import Any, Self

from ...protocol.trace import Phase, Trace, TraceError
from ...protocol.wording import format_traceback
from ..rewards import NOT_APPLICABLE, Scorer
from ..rollout import Rollout
from ..scope.faults import trace_error
from .credit import NotANumber, add_up, finite, give


class Scoring:
    def __init__(self, scorers: list[Scorer], timeout: float | None) -> None:
        self.single = [scorer for scorer in scorers if scorer.kind != "group_reward"]
        self.group = [scorer for scorer in scorers if scorer.kind == "group_reward"]
        self.weights = {scorer.name: scorer.weight for scorer in scorers if scorer.kind != "metric"}
        self.timeout = timeout

    async def score_rollout(self, r: Rollout) -> None:
        await self._score(self.single, [r], {"task": r.task, "trace": r.trace, "r": r})

    async def score_group(self, members: list[Rollout]) -> None:
        traces = [r.trace for r in members]
        await self._score(self.group, members, {"task": members[0].task, "traces": traces, "rollouts": members[:]})

    async def _score(self, scorers: list[Scorer], members: list[Rollout], values: dict[str, Any]) -> None:
        """Adds to the members' `rewards` and `metrics`, or fails them."""
        if not scorers:
            return
        scope, running = members[0].scope, scorers[0]
        results: list[tuple[Scorer, Any]] = []

        def call(scorer: Scorer) -> Any:
            nonlocal running
            running = scorer
            activity.move_on(scorer.name)
            return scorer.function(**{name: _supply(want, values) for name, want in scorer.wants.items()})

        def call_plain() -> None:  # All in one hop, which costs more than most rewards do.
            for scorer in plain:
                if not abandoned:
                    results.append((scorer, call(scorer)))
            activity.move_on(None)  # The wait for the event loop is not the last reward's time.

        abandoned = False
        timeout = scope.session.clock.timeout(self.timeout)
        try:
            with _GroupScoring(members) if len(members) > 1 else scope.doing(Phase.SCORING) as activity:
                async with timeout:
                    if plain := [scorer for scorer in scorers if not scorer.is_async]:
                        await scope.shared.threads.run(call_plain, "a reward", scope)
                    for running, result in results:  # A plain decorator may wrap an async function.
                        if inspect.iscoroutine(result):
                            activity.move_on(running.name)
                            result = await result
                        _record(running, result, members)
                    for scorer in scorers:
                        if scorer.is_async:
                            _record(scorer, await call(scorer), members)
                if timeout.expired():  # The reward swallowed the cancel, and made a number up.
                    raise TimeoutError
        except BaseException as raised:
            abandoned = True
            if scope.interrupted or scope.refuses(raised):
                raise
            if timeout.expired():
                cause = f"{running} did not finish in {self.timeout:g} s. If it needs longer, raise `reward_timeout`."
                error = TraceError(
                    Phase.SCORING, cause, False, "reward_timeout", format_traceback(raised.__cause__ or raised)
                )
            elif isinstance(raised, NotANumber):
                error = TraceError(
                    Phase.SCORING, f"{running} returned {raised}", False, "bad_reward", _defined_at(running)
                )
            else:
                error = trace_error(raised, Phase.SCORING, str(running))
            for r in members:
                r.trace.fail(error)

    def total(self, trace: Trace) -> None:
        """Set the trace's reward to the weighted sum, and check the numbers that the environment wrote itself."""
        try:
            if trace.metrics:
                _clean_metrics(trace)
            if trace.error is None:
                add_up(trace, self.weights)
                if self.weights and self.weights.keys().isdisjoint(trace.rewards):  # The empty sum is no score of 0.
                    cause = "no reward applies to this task. Give it one, or leave the task out."
                    trace.fail(TraceError(Phase.SCORING, cause, False, "bad_reward"))
        except NotANumber as error:
            trace.fail(TraceError(Phase.SCORING, f"a metric or the weighted sum is {error}", False, "bad_reward"))


class _GroupScoring(contextlib.ExitStack):
    """One activity in each member's scope."""

    def __init__(self, members: list[Rollout]) -> None:
        super().__init__()
        self._activities = [r.scope.doing(Phase.SCORING) for r in members]

    def __enter__(self) -> Self:
        for activity in reversed(self._activities):  # The first is innermost, as the processes that start are its own.
            self.enter_context(activity)
        return self

    def move_on(self, name: str | None) -> None:
        for activity in self._activities:
            activity.move_on(name)


def _supply(want: str, values: dict[str, Any]) -> Any:
    if want == "box":
        return values["r"].box
    return values[want][:] if want in ("traces", "rollouts") else values[want]  # One reward may sort its list.


def _record(scorer: Scorer, result: Any, members: list[Rollout]) -> None:
    if scorer.kind == "reward":
        give(members[0].trace, scorer.name, result)
    elif scorer.kind == "metric":
        members[0].trace.metrics[scorer.name] = math.nan if result is NOT_APPLICABLE else result
    elif result is not NOT_APPLICABLE:
        ordered = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping | Set)
        scores: Sequence[Any] = list(result) if ordered else ()
        if len(scores) != len(members):
            raise NotANumber(f"{result!r:.100}, not one number for each of its {len(members)} traces.")
        for r, score in zip(members, scores, strict=True):
            give(r.trace, scorer.name, score)


def _clean_metrics(trace: Trace) -> None:
    """None and NaN mean that there is no value. JSON could not carry them."""
    given, trace.metrics = trace.metrics, {}
    for name, value in given.items():
        if value is not None and not (isinstance(value, Real) and (value != value or abs(value) == math.inf)):
            try:
                trace.metrics[str(name)] = finite(value)
            except NotANumber as error:
                raise NotANumber(f"wrong: {name} is {error}") from None


def _defined_at(scorer: Scorer) -> str | None:
    code = getattr(inspect.unwrap(scorer.function), "__code__", None)
    return code and f'  File "{code.co_filename}", line {code.co_firstlineno}, in {code.co_name}\n'
