"""What the trainer adapters share."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..protocol.errors import SetupError
from ..protocol.trace import Trace, has_several_rewards


class TrainingRow(NamedTuple):
    """A sequence as trainers take it. `mask` and `logprobs` cover the response."""

    prompt_ids: list[int]
    response_ids: list[int]
    mask: list[int]
    logprobs: list[float]


def rows_of(trace: Trace, max_prompt: int | None = None) -> list[TrainingRow]:
    """The sequences with sampled tokens, the last turn's last. A prompt's excess opens the response, masked."""
    if trace.error:
        return []
    if has_several_rewards(trace):
        raise SetupError(
            f"the chats of {trace.env} have different rewards, and this trainer takes one for a rollout. "
            "Train with client.batches, or with the adapter for slime."
        )
    last_turns = {turn.row: number for number, turn in enumerate(trace.turns) if turn.row is not None}
    sequences, rows = trace.sequences(), []
    for index in sorted(range(len(sequences)), key=lambda index: last_turns.get(index, -1)):
        sequence = sequences[index]
        if 1 in sequence.mask:
            cut = min(sequence.mask.index(1), max_prompt or len(sequence.mask))
            ids = sequence.token_ids
            rows.append(TrainingRow(ids[:cut], ids[cut:], sequence.mask[cut:], sequence.logprobs[cut:]))
    return rows


def why_no_rows(trace: Trace) -> str:
    if trace.error:
        return f"{trace.error.code} in the phase {trace.error.phase}: {trace.error.cause}"
    if trace.stop_condition == "context_overflow":  # From a daemon of release 0.1.
        return "its first prompt left no room for a reply. Raise the trainer's length limits"
    return f"it has no sampled tokens ({trace.no_tokens or trace.stop_condition})"


def task_in(cell: Any) -> Any:
    """In a dataset, a task's fields hold None for each one that only other rows give."""
    return {name: value for name, value in cell.items() if value is not None} if isinstance(cell, Mapping) else cell


def name_of(tokenizer: Any) -> str:
    """The daemon has another working directory."""
    name = tokenizer.name_or_path
    return os.path.abspath(name) if os.path.isdir(name) else name
