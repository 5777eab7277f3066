"""Today's rewards on a run's saved traces. The policy is not called, and the old folder is only read."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec import Struct

from ..clients import AsyncClient
from ..protocol.errors import SetupError
from ..protocol.recording import decode_trace
from ..protocol.trace import Phase, Trace, TraceError
from ..system.files import replacing
from .folder import Folder
from .plan import Plan
from .rows import ResultRow, distinct_lines, encode_row
from .run import client_model, for_each, read_key, redact_error
from .task_fields import TaskFields

LARGEST = 10


class Change(Struct, omit_defaults=True):
    task_idx: int
    rollout: int
    before: float
    after: float
    chat: str | None = None  # The player whose reward this is, if the rollout's own did not move.


class Changes(Struct):
    unchanged: int = 0
    rose: int = 0
    fell: int = 0
    newly_scored: int = 0
    newly_failed: int = 0
    not_rescored: int = 0  # They failed before scoring, or their group is incomplete.
    largest: list[Change] = []

    def add(self, row: ResultRow, trace: Trace) -> None:
        before, after = row.reward, trace.reward
        if before is None or after is None:
            self.unchanged += before is after
            self.newly_scored += after is not None
            self.newly_failed += before is not None
            return
        pairs: dict[str | None, tuple[float, float]] = {None: (before, after)}
        for name, chat in row.chats.items():  # A zero-sum game's own reward never moves.
            if chat.trained and chat.reward is not None and (now := trace.reward_of(name)) is not None:
                pairs[name] = chat.reward, now
        for name, (before, after) in pairs.items():
            if not math.isclose(before, after, abs_tol=1e-12):
                self.rose += after > before
                self.fell += after < before
                moves = [*self.largest, Change(row.task_idx, row.rollout, before, after, name)]
                self.largest = heapq.nlargest(LARGEST, moves, key=lambda change: abs(change.after - change.before))
                return
        self.unchanged += 1


Batch = list[tuple[ResultRow, Trace]]


async def rescore(
    client: AsyncClient, source: Folder, target: Folder, plan: Plan, on_trace: Callable[[Trace], None]
) -> Changes:
    """`target` gets its results whole or not at all: a resume would make missing ones anew, with the policy."""
    changes = Changes()
    key = read_key(plan.model, required=False)  # Only a judge that shares the policy's endpoint needs it.
    model = client_model(plan.model, key)
    tasks = TaskFields(client, plan.env.name)

    async def settle(batch: Batch) -> None:
        traces = [trace for _, trace in batch]
        fields = traces[0].task_idx is not None and await tasks.of(
            traces[0].task_idx
        )  # Today's, as the rewards see them.
        is_whole = len(batch) == plan.request_size
        if is_whole:
            traces = await client.score(
                traces, model=model, grouped=plan.env.grouped, env=plan.env.name, timeout=plan.timeout
            )
        for (row, _), trace in zip(batch, traces, strict=True):
            if not is_whole:  # Its old reward must not pass for one of today's.
                trace.fail(TraceError(Phase.SCORING, "its group is incomplete", True, "incomplete_group"))
            if is_whole and (row.error is None or row.error.phase == Phase.SCORING):
                changes.add(row, trace)
            else:
                changes.not_rescored += 1
            trace.task = fields or trace.task
            redact_error(trace, key, plan.model)
            results.write(encode_row(trace, row.rollout))
            on_trace(trace)

    with replacing(target.results) as results:
        await for_each(_batches(source, plan), settle, plan.concurrent_requests)
    target.write_plan(plan, key)
    return changes


def _batches(source: Folder, plan: Plan) -> Iterator[Batch]:
    """Single rollouts, or groups. A run writes a group's rows together, so few are ever held."""
    waiting: defaultdict[int, Batch] = defaultdict(list)
    for line, row in distinct_lines(source.results, plan):
        try:
            waiting[row.task_idx].append((row, decode_trace(line.data)))
        except ValueError as error:
            raise SetupError(f"{source.results}, line {line.number}: {error}. Mend or remove the line.") from None
        if len(waiting[row.task_idx]) == plan.request_size:
            yield sorted(waiting.pop(row.task_idx), key=lambda pair: pair[0].rollout)
    yield from waiting.values()
