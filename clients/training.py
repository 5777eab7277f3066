"""What the trainer adapters share."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import structlog

from ..protocol.errors import RolloutdError, SetupError
from ..protocol.trace import Trace, has_several_rewards
from .options import task_in

log = structlog.get_logger()

MAX_FAILED_BATCHES = 3  # In a row, with no rollout to train on.


class TrainingRow(NamedTuple):
    """A sequence as trainers take it. `mask` and `logprobs` cover the response."""

    prompt_ids: list[int]
    response_ids: list[int]
    mask: list[int]
    logprobs: list[float]
    chat: str | None = None
    reward: float | None = None  # Its chat's.
    arrays: Mapping[str, Any] = {}  # Over the prompt and the response.


def rows_of(trace: Trace, max_prompt: int | None = None) -> list[TrainingRow]:
    """For a trainer that takes one reward for a rollout."""
    if has_several_rewards(trace):
        raise SetupError(
            f"the chats of {trace.env} have different rewards, and this trainer takes one for a rollout. "
            "Train with client.batches, or with the adapter for slime or for TRL's AsyncGRPOTrainer."
        )
    return rows_of_all_chats(trace, max_prompt)


def rows_of_all_chats(trace: Trace, max_prompt: int | None = None) -> list[TrainingRow]:
    """The sequences with sampled tokens, the last turn's last. A prompt's excess opens the response, masked."""
    if trace.error:
        return []
    last_turns = {turn.row: number for number, turn in enumerate(trace.turns) if turn.row is not None}
    sequences, rows = trace.sequences(), []
    for index in sorted(range(len(sequences)), key=lambda index: last_turns.get(index, -1)):
        sequence = sequences[index]
        if 1 in sequence.mask:
            cut = min(sequence.mask.index(1), max_prompt or len(sequence.mask))
            ids, mask, logprobs = sequence.token_ids, sequence.mask[cut:], sequence.logprobs[cut:]
            rows.append(
                TrainingRow(ids[:cut], ids[cut:], mask, logprobs, sequence.chat, sequence.reward, sequence.arrays)
            )
    return rows


@dataclass(slots=True)
class _SharedGroup:
    traces: asyncio.Task[list[Trace]]
    taken: int = 0


class SharedGroups:
    """Runs a group as one request, for a trainer that asks for its members one by one."""

    def __init__(self) -> None:
        self._groups: dict[Hashable, _SharedGroup] = {}

    async def member(self, name: Hashable, n: int, run: Callable[[], Coroutine[Any, Any, list[Trace]]]) -> Trace:
        """The next of the group's `n` traces. The first member's `run` starts them all, and any can cancel them all."""
        if name not in self._groups:
            self._groups[name] = _SharedGroup(asyncio.create_task(run()))
        group = self._groups[name]
        member, group.taken = group.taken, group.taken + 1
        if group.taken == n:
            del self._groups[name]
        try:
            return (await group.traces)[member]
        except BaseException:
            self._groups.pop(name, None)
            raise


class FailureStreak:
    """The rollouts that have failed in a row, for a trainer that gets them one by one."""

    def __init__(self) -> None:
        self._length = 0

    def count(self, trace: Trace, failed: bool, batch_size: int) -> None:
        """Raises once the streak is as long as several batches."""
        self._length = self._length + 1 if failed else 0
        if self._length >= MAX_FAILED_BATCHES * batch_size:
            raise RolloutdError(f"the last {self._length} rollouts all failed. One: {why_no_rows(trace)}")
        if failed:
            log.warning("a rollout failed, and stays out of the baseline", cause=why_no_rows(trace)[-1000:])


def why_no_rows(trace: Trace) -> str:
    if trace.error:
        return f"{trace.error.code} in the phase {trace.error.phase}: {trace.error.cause}"
    if trace.stop_condition == "context_overflow":  # From a daemon of release 0.1.
        return "its first prompt left no room for a reply. Raise the trainer's length limits"
    return f"it has no sampled tokens ({trace.no_tokens or trace.stop_condition})"


def metrics_of(trace: Trace) -> dict[str, float]:
    rewards = {f"rewards/{name}": value for name, value in trace.rewards.items()}
    return rewards | {f"metrics/{name}": value for name, value in trace.metrics.items()}


def task_in_prompt(prompt: Any) -> Any:
    """The task in a cell of TRL's column `prompt`."""
    return {"prompt": prompt} if isinstance(prompt, str | list) else task_in(prompt)


def name_of(tokenizer: Any) -> str:
    """The daemon has another working directory."""
    name = tokenizer.name_or_path
    return os.path.abspath(name) if os.path.isdir(name) else name
