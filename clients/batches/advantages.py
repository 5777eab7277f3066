"""Rewards centred within a group. A player is compared with the same player, and a turn with the same turn."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable

from ...protocol.trace import Trace, Turn

AdvantageSpan = tuple[int, int, float]  # A turn's sampled tokens [start:end], and their advantage.


def mean(values: Collection[float]) -> float:
    return math.fsum(values) / len(values)  # `statistics` is slow to import.


def centre(rewards: list[float]) -> list[float]:
    baseline = mean(rewards)
    return [_difference(reward, baseline) for reward in rewards]


def turn_advantages(group: list[Trace]) -> list[list[tuple[Turn, float]]]:
    """For each trace, its trained turns with their advantages. A failed trace has none."""
    result: list[list[tuple[Turn, float]]] = [[] for _ in group]
    scored = {member: trace for member, trace in enumerate(group) if trace.reward is not None}
    players = defaultdict[str | None, defaultdict[int, list[Turn]]](lambda: defaultdict(list))
    for member, trace in scored.items():
        for turn in trace.turns:
            if turn.trained:
                players[turn.chat][member].append(turn)
    for chat, turns_by_member in players.items():
        # A rollout of one player that scored without a turn is still an attempt at the task.
        peers = scored if not any(trace.chats for trace in scored.values()) else turns_by_member
        rewards = {member: scored[member].reward_of(chat) or 0.0 for member in peers}
        if any(turn.reward is not None for turns in turns_by_member.values() for turn in turns):
            for member, turn, advantage in _by_turn(turns_by_member, rewards):
                result[member].append((turn, advantage))
        else:
            for member, advantage in zip(rewards, centre(list(rewards.values())), strict=True):
                result[member] += [(turn, advantage) for turn in turns_by_member.get(member, ())]
    return result


def _by_turn(turns: dict[int, list[Turn]], totals: dict[int, float]) -> Iterable[tuple[int, Turn, float]]:
    """One player's advantages, where turns have rewards of their own."""
    rewards = {member: [totals[member] if t.reward is None else t.reward for t in turns[member]] for member in turns}
    # A turn that only one member reached has no peers. Compared with itself, it would escape its penalty.
    overall = mean([mean(each) for each in rewards.values()])
    for place in range(max(map(len, rewards.values()))):
        reached = {member: each[place] for member, each in rewards.items() if place < len(each)}
        baseline = mean(reached.values()) if len(reached) > 1 else overall
        for member, reward in reached.items():
            yield member, turns[member][place], _difference(reward, baseline)


def has_signal(group: list[Trace]) -> bool:
    """Whether training on the group would change the policy."""
    return any(advantage for turns in turn_advantages(group) for _, advantage in turns)


def advantages_of(group: list[Trace]) -> list[list[list[AdvantageSpan]]]:
    """For each trace, for each of its rows, the spans of its turns. A failed trace has no rows."""
    result = []
    for trace, turns in zip(group, turn_advantages(group), strict=True):
        rows: list[list[AdvantageSpan]] = [[] for _ in trace.token_rows if trace.reward is not None]
        for turn, advantage in turns:
            if turn.row is not None:
                rows[turn.row].append((turn.start, turn.end, advantage))
        result.append(rows)
    return result


def _difference(reward: float, baseline: float) -> float:
    """Rounding in a mean or a weighted sum is no signal, and a trainer that divides by the spread would amplify it."""
    return 0.0 if math.isclose(reward, baseline, rel_tol=1e-12, abs_tol=1e-15) else reward - baseline
