"""Calls that are asked again: after a fault, or because an agent never got the answer."""

import asyncio
from collections import deque
from dataclasses import dataclass

from ..protocol.errors import Failure
from .call import Call
from .completion import Completion
from .messages import snapshot
from .recorder import Answer

_MAX_REPLAYS = 10  # An agent that loops on one prompt must use up its turns in the end.
_REMEMBERED = 64


@dataclass(slots=True)
class _Answered:
    call: Call
    answer: Answer
    replays: int = 0


class Repeats:
    def __init__(self) -> None:
        self._flying: dict[Call, asyncio.Event | None] = {}  # An event is made only if someone waits.
        self._failed: list[tuple[Call, Failure]] = []
        self._answered: deque[_Answered] = deque(maxlen=_REMEMBERED)

    @property
    def failure(self) -> Failure | None:
        return self._failed[0][1] if self._failed else None

    def began(self, call: Call) -> None:
        self._flying[call] = None

    def ended(self, call: Call) -> None:
        if event := self._flying.pop(call):
            event.set()

    def failed(self, call: Call, failure: Failure) -> None:
        if not any(call.asks_the_same(other) for other, _ in self._failed):
            self._failed.append((call, failure))

    def unmended(self, call: Call) -> list[Call]:
        """The failures that this call would mend. Asked at its start: a twin already in flight is not a retry."""
        return [other for other, _ in self._failed if call.asks_the_same(other)]

    def mend(self, calls: list[Call]) -> None:
        self._failed = [entry for entry in self._failed if entry[0] not in calls]

    def answered(self, call: Call, answer: Answer) -> None:
        self._answered.append(_Answered(call, answer))

    async def replay(self, call: Call, *, certain: bool) -> Completion | None:
        """The recorded answer, if this call repeats one that was answered."""
        if twin := next((other for other in self._flying if _identical(call, other)), None):
            if not certain:  # Both are wanted: this is sampling in parallel.
                call.parallel = twin.parallel = True
                return None
            # The agent gave up on the twin, and its disconnect has not reached us yet.
            event = self._flying[twin] = self._flying[twin] or asyncio.Event()
            await event.wait()
        twins = [entry for entry in self._answered if _identical(call, entry.call)]
        if not twins or self.unmended(call):
            return None
        entry = twins[-1]
        answer = entry.answer
        if answer.node.continued or entry.replays >= _MAX_REPLAYS:  # An answer that a later prompt quotes did arrive.
            return None
        # Answers are seldom lost, so only a lone call's first repeat is guessed to be a retry.
        if not certain and (len(twins) > 1 or entry.replays or entry.call.parallel):
            return None
        entry.replays += 1
        return Completion(
            snapshot(answer.node.message), answer.finish_reason, answer.input_tokens, answer.output_tokens
        )


def _identical(call: Call, other: Call) -> bool:
    return call.extra == other.extra and call.asks_the_same(other)
