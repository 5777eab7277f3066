"""What rewards returned, checked and added up for the rollout, its chats and its turns."""

import math
from collections import defaultdict
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from ...protocol.trace import Credit, Trace
from ..rewards import NOT_APPLICABLE


class NotANumber(Exception):
    pass


def finite(value: Any) -> float:
    """Takes whatever converts itself to a float: bools, Decimals, numpy scalars, tensors. Text is no number."""
    if type(value) is not float:
        try:
            if isinstance(value, (str, bytes)) or not hasattr(value, "__float__") or getattr(value, "ndim", 0):
                raise TypeError
            value = complex(value)
            if value.imag:
                raise TypeError
            value = value.real
        except (TypeError, ValueError, OverflowError):
            shown = "a huge integer" if isinstance(value, int) else f"{value!r:.100}"
            hint = " Is a `return` missing?" if value is None else ""
            raise NotANumber(f"{shown}, not a finite number.{hint}") from None
    if not math.isfinite(value):
        raise NotANumber(f"{value}, not a finite number.")
    return value


def give(trace: Trace, name: str, result: Any) -> None:
    """Record what the reward `name` returned. Raises NotANumber."""
    if type(result) is float or not isinstance(result, Mapping):
        if result is not NOT_APPLICABLE:
            trace.rewards[name] = finite(result)
        return
    credits = [credit for key in result if (credit := _credit(trace, name, key, result))]
    trace.credits += credits
    players = [chat for chat, named in trace.chats.items() if named.trained] or [""]
    trace.rewards[name] = sum(each.score for each in credits if _player_of(trace, each) in players) / len(players)


def _credit(trace: Trace, name: str, key: Any, result: Mapping[Any, Any]) -> Credit | None:
    if isinstance(key, Integral) and not isinstance(key, bool):
        if not (-len(trace.turns) <= (index := int(key)) < len(trace.turns) and trace.turns[index].trained):
            raise NotANumber(f"a score for turn {key}, but trace.turns[{key}] is not a trained turn.")
        return Credit(name, finite(result[key]), turn=index % len(trace.turns))
    if key in trace.chats:
        return Credit(name, finite(result[key]), chat=str(key))
    players = [chat for chat, named in trace.chats.items() if chat and named.trained]
    # A game that the policy ends early may not have opened every chat. That must not turn its penalty into an error.
    if players and isinstance(key, str) and all(chat in result for chat in players):
        return None
    known = f"The chats are {', '.join(map(repr, trace.chats))}" if trace.chats else "Name one with r.chat(name=...)"
    raise NotANumber(f"{result!r:.100}, not a finite number, and no chat is named {key!r:.40}. {known}.")


def _player_of(trace: Trace, credit: Credit) -> str:
    return (credit.chat if credit.turn is None else trace.turns[credit.turn].chat) or ""


def add_up(trace: Trace, weights: Mapping[str, float]) -> None:
    """Set the reward of the trace, of its chats, and of its turns if any has its own. Raises NotANumber."""
    scores = trace.rewards
    trace.reward = finite(
        sum([weight * finite(scores[name]) for name, weight in weights.items() if name in scores], 0.0)
    )
    if not (trace.chats or trace.credits):
        return
    divided = {credit.reward for credit in trace.credits}
    shared = sum(weight * scores[name] for name, weight in weights.items() if name in scores and name not in divided)
    of_chats, of_turns, totals = defaultdict[str, float](float), defaultdict[int, float](float), defaultdict(float)
    for credit in trace.credits:
        value = finite(weights[credit.reward] * credit.score)
        totals[_player_of(trace, credit)] += value
        if credit.turn is None:
            of_chats[credit.chat or ""] += value
        else:
            of_turns[credit.turn] += value
    for name, chat in trace.chats.items():
        chat.reward = finite(shared + totals[name]) if chat.trained else totals.get(name)
    with_turn_rewards = {trace.turns[index].chat for index in of_turns}
    for index, turn in enumerate(trace.turns):
        if turn.trained and turn.chat in with_turn_rewards:
            turn.reward = shared + of_chats[turn.chat or ""] + of_turns[index]


def clear(trace: Trace) -> None:
    """Take every reward off a saved trace, which is to be scored again."""
    trace.reward, trace.rewards, trace.credits = None, {}, []
    for part in (*trace.chats.values(), *trace.turns):
        part.reward = None
