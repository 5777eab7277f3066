"""Calls that are asked again: after a fault, or because an agent never got the recorded answer."""

import asyncio
from dataclasses import dataclass

from ..protocol.errors import Failure
from .call import Caller, ModelCall
from .completion import Completion
from .messages import snapshot
from .recorder import RecordedTurn

_MAX_REPLAYS = 10  # An agent that loops on one prompt must use up its turns in the end.
_REMEMBERED = 64
CALLERS_FAULTS = ("model_rejected", "model_tokenizer")


@dataclass(slots=True)
class _Answered:
    call: ModelCall
    answer: RecordedTurn
    replays: int = 0


class Repeats:
    """A rollout's calls in flight, its failed ones and its last answered ones."""

    def __init__(self) -> None:
        self._flying: dict[ModelCall, asyncio.Event | None] = {}  # An event is made only if someone waits.
        self._failed: list[tuple[ModelCall, Failure]] = []
        self._answered: list[_Answered] = []

    @property
    def failure(self) -> Failure | None:
        return self._failed[0][1] if self._failed else None

    def began(self, call: ModelCall) -> None:
        self._flying[call] = None

    def ended(self, call: ModelCall) -> None:
        if event := self._flying.pop(call):
            event.set()

    def failed(self, call: ModelCall, failure: Failure) -> None:
        if call.caller is Caller.SIDE and failure.code in CALLERS_FAULTS:
            return  # Or a policy could escape its score by running a command that makes a bad call.
        if not any(call.asks_the_same(other) for other, _ in self._failed):
            self._failed.append((call, failure))

    def unresolved_failures(self, call: ModelCall) -> list[ModelCall]:
        """The failed calls that this call repeats. Ask as it starts, since a call already in flight is not a retry."""
        return [other for other, _ in self._failed if call.asks_the_same(other)]

    def resolve(self, calls: list[ModelCall]) -> None:
        self._failed = [entry for entry in self._failed if entry[0] not in calls]

    def dismiss(self, failure: Failure) -> None:
        self._failed = [entry for entry in self._failed if entry[1] is not failure]

    def answered(self, call: ModelCall, answer: RecordedTurn) -> None:
        self._answered.append(_Answered(call, answer))
        del self._answered[:-_REMEMBERED]

    async def replay(self, call: ModelCall, *, certain: bool) -> Completion | None:
        """The recorded answer, if this call repeats one that was answered."""
        if twin := next((other for other in self._flying if _identical(call, other)), None):
            if not certain:  # Both are wanted: this is sampling in parallel.
                call.parallel = twin.parallel = True
                return None
            # The agent gave up on the twin, and its disconnect has not reached us yet.
            event = self._flying[twin] = self._flying[twin] or asyncio.Event()
            await event.wait()
        twins = [entry for entry in self._answered if _identical(call, entry.call)]
        if not twins or self.unresolved_failures(call):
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


def _identical(call: ModelCall, other: ModelCall) -> bool:
    return call.extra == other.extra and call.asks_the_same(other)
