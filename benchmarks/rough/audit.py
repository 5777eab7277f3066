"""What the trainer received, checked against the engines' ledgers. Nothing here uses a server's own counts."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from rolloutd.protocol.tokens import Sequence

from ..programs.rough_engine import SERIALS, LedgerLine, digest


class Assignment(NamedTuple):
    seed: int
    turns: int
    poison: bool = False


@dataclass
class Delivery:
    """How a rollout ended for the trainer."""

    error: str | None = None
    reward: float | None = None
    rows: list[Sequence] = field(default_factory=list)


class TokenLedger:
    """The file to which all engines append."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self.path = path
        self.answers: list[LedgerLine] = []
        self._offset = 0

    def read(self) -> list[LedgerLine]:
        """The answers since the last read."""
        with self.path.open("rb") as file:
            file.seek(self._offset)
            data = file.read()
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        self.answers += (new := msgspec.json.Decoder(LedgerLine).decode_lines(whole))
        return new


@dataclass
class Audit:
    """Rollouts and tokens are the innocent tasks'."""

    rollouts: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    wrong_rewards: int = 0
    poison: str | None = None  # The poison task's error.
    aborts: int = 0
    refusals: int = 0
    returned: int = 0  # Tokens that the engines returned.
    once: int = 0  # Of those, the ones that the trainer has exactly once, in the rollout and after the prompt they had.
    repeated: int = 0
    foreign: int = 0  # Tokens marked as sampled that no engine returned in that place.
    wrong_version: int = 0
    no_version: int = 0
    cut_turns: int = 0  # Aborted turns that were scored as if the model had ended them.

    def broken_promises(self) -> list[str]:
        promises = {
            "an innocent rollout failed": self.failures,
            "a reward is wrong": self.wrong_rewards,
            "the poison task did not get worker_died": self.poison != "worker_died",
            "a token has a wrong version, or none": self.wrong_version or self.no_version,
            "under 99% of the tokens reached the trainer exactly once": self.once < 0.99 * self.returned,
            "a token reached the trainer twice, or in the wrong place": self.repeated or self.foreign,
            "half a turn was scored": self.cut_turns,
            "no call was aborted, or none refused, so the run shows nothing": not (self.aborts and self.refusals),
        }
        return [promise for promise, broken in promises.items() if broken]


def audit(answers: list[LedgerLine], results: dict[Assignment, Delivery]) -> Audit:
    found, answers = Audit(), [answer for answer in answers if answer.innocent]
    sources = {answer.first_serial + at: answer for answer in answers for at in range(len(answer.token_ids))}
    reasons = Counter(answer.finish_reason for answer in answers)
    found.aborts, found.refusals = reasons["abort"], reasons["refused"]
    found.returned = sum(len(answer.token_ids) for answer in answers)
    received: Counter[int] = Counter()
    for task, result in results.items():
        if task.poison:
            found.poison = result.error
            continue
        found.rollouts += 1
        if result.error:
            found.failures[result.error] += 1
            continue
        found.wrong_rewards += result.reward != task.turns
        for row in result.rows:
            received.update(_trace_row(task, row, sources, found))
    found.once = sum(count == 1 for count in received.values())
    found.repeated = len(received) - found.once
    return found


def _trace_row(task: Assignment, row: Sequence, sources: dict[int, LedgerLine], found: Audit) -> list[int]:
    """The serial numbers of a row's genuine tokens. What is wrong with the row is counted in `found`."""
    serials, before = [], 0  # A digest of the ids so far.
    for at, token in enumerate(row.token_ids):
        if row.mask[at]:
            serial = round(-row.logprobs[at] * SERIALS)
            if (source := sources.get(serial)) and _fits(source, serial, task, token, before):
                serials.append(serial)
                found.no_version += row.versions[at] == -1
                found.wrong_version += row.versions[at] not in (-1, source.version)
                ends_turn = at + 1 == len(row.mask) or not row.mask[at + 1]
                found.cut_turns += ends_turn and source.finish_reason == "abort"
            else:
                found.foreign += 1
        before = digest([token], before)
    return serials


def _fits(source: LedgerLine, serial: int, task: Assignment, token: int, before: int) -> bool:
    at = serial - source.first_serial
    sampled = source.seed, source.token_ids[at], digest(source.token_ids[:at], source.prompt_digest)
    return sampled == (task.seed, token, before)
