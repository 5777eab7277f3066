"""Scores each task's reference reply and an empty reply, to find rewards that are wrong."""

import asyncio
import itertools
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..envs.load.loaded import LoadedEnv
from ..envs.run.runner import Runner
from ..envs.testing import Reply, ScriptedModel
from ..protocol.job import Job
from ..protocol.messages import Budgets, ModelSpec, RunRequest
from ..protocol.trace import Trace
from ..protocol.wording import clip, describe
from .eval_report import say

AUDIT_SECONDS = 60  # Unless the user asks for a number of tasks.
AT_ONCE = 8
SPARE_TURNS = 8  # Empty replies after the script, for a rollout that would ask for ever.
LISTED = 10  # Tasks printed for each kind of finding.


@dataclass
class Findings:
    tried: int = 0
    references: int = 0
    asks_a_model: bool = False
    # From a task's index to what happened.
    bad_references: dict[int, str] = field(default_factory=dict)
    empty_scores: dict[int, str] = field(default_factory=dict)
    empty_fails: dict[int, str] = field(default_factory=dict)


@dataclass
class Audit:
    loaded: LoadedEnv
    runner: Runner
    model: ScriptedModel
    url: str
    timeout: float
    findings: Findings = field(default_factory=Findings)

    async def run(self, indexes: Sequence[int], seconds: float | None) -> Findings:
        pending, ends = iter(indexes), seconds and time.monotonic() + seconds

        async def work() -> None:
            while not (self.findings.asks_a_model or (ends and time.monotonic() > ends)):
                if (index := next(pending, None)) is None:
                    return
                await self._try_task(index)

        hook, sys.breakpointhook = sys.breakpointhook, lambda *_, **__: None
        try:
            await self._try_task(next(pending))  # Alone, so that a paid judge is found with one call.
            await asyncio.gather(*(work() for _ in range(AT_ONCE)))
        finally:
            sys.breakpointhook = hook
        return self.findings

    async def _try_task(self, index: int) -> None:
        found = self.findings
        empty = await self._play(index, [])
        if any(not turn.trained for turn in empty.turns):
            found.asks_a_model = True
            return
        found.tried += 1
        if empty.error:
            found.empty_fails[index] = _describe(empty)
        elif sum(weight * empty.rewards.get(name, 0) for name, weight in self._weights().items()) > 0:
            found.empty_scores[index] = _describe(empty)
        try:
            reference = self.loaded.env.reference_reply(self.loaded.tasks[index])
            if reference is None:
                return
            replies = [reference] if isinstance(reference, str | dict) else list(reference)
        except Exception as error:
            found.bad_references[index] = f"reference_reply raised {describe(error)}"
        else:
            trace = await self._play(index, replies)
            if any(not turn.trained for turn in trace.turns):
                found.asks_a_model = True
                return
            if trace.error or any(
                weight > 0 and trace.rewards.get(name, 1) < 1 for name, weight in self._weights().items()
            ):
                found.bad_references[index] = _describe(trace)
        found.references += 1

    def _weights(self) -> dict[str, float]:
        """Without group rewards, which mean nothing for a rollout that has no peers."""
        return {scorer.name: scorer.weight for scorer in self.loaded.scorers if scorer.kind == "reward"}

    async def _play(self, index: int, replies: Sequence[Reply]) -> Trace:
        self.model.scripts.append(itertools.chain(replies, itertools.repeat("")))
        model = ModelSpec("scripted", f"{self.url}/{len(self.model.scripts) - 1}/v1")
        budgets = Budgets(max_turns=self.loaded.default_budgets.max_turns or len(replies) + SPARE_TURNS)
        deadline = asyncio.get_running_loop().time() + self.timeout
        job = Job(f"audit-{len(self.model.scripts)}", RunRequest(model, budgets=budgets), index, 1, True, deadline)
        return (await self.runner.run(job))[0]


def print_findings(found: Findings, total: int) -> None:
    if found.asks_a_model:
        say("\nThe audit of rewards stopped: a script cannot stand in for this environment's judge or simulated user.")
    if not found.tried:
        return
    rest = " Use --audit TASKS for more." if found.tried < total and not found.asks_a_model else ""
    say(f"\nAudited the rewards of {found.tried} of {total} tasks.{rest}")
    if found.references:
        _print_kind(
            f"The reference reply gets full marks on {found.references - len(found.bad_references)} of "
            f"{found.references}",
            "It does not on",
            found.bad_references,
        )
    else:
        say("No task has a reference reply. An environment gives one with `reference_reply(task)`.")
    _print_kind(f"An empty reply scores on {len(found.empty_scores)} of {found.tried}", "They are", found.empty_scores)
    if found.empty_fails:
        _print_kind(
            f"An empty reply gets an error, and no score, on {len(found.empty_fails)}", "They are", found.empty_fails
        )


def _print_kind(summary: str, lead: str, tasks: dict[int, str]) -> None:
    say(f"{summary}. {lead}:" if tasks else f"{summary}.")
    indexes = sorted(tasks)
    for index in indexes[:LISTED]:
        say(f"  task {index}: {clip(' '.join(tasks[index].split()), 400)}")
    if indexes[LISTED:]:
        say(f"  and tasks {clip(', '.join(map(str, indexes[LISTED:])), 2000)}")


def _describe(trace: Trace) -> str:
    if trace.error:
        return f"failed in {trace.error.phase}: {trace.error.cause}"
    details = ", ".join(f"{name} {value}" for name, value in (trace.rewards | trace.info).items())
    return f"reward {trace.reward:g} ({details})"
