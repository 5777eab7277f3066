"""A number game, with a tool, several turns and a group reward."""

import random
from collections.abc import Iterator

from pydantic import BaseModel, PositiveInt

from ...protocol.trace import Message, Trace
from ..env import Env, Task
from ..rewards import group_reward, reward
from ..rollout import Rollout


class Secret(Task):
    answer: int


class Guess(Env[Secret]):
    """The model finds a number by asking whether it is higher or lower. Fewer guesses than its peers earn a bonus."""

    class Options(BaseModel):
        count: PositiveInt = 100
        seed: int = 0
        largest: PositiveInt = 100
        guesses: PositiveInt = 10

    options: Options
    max_turns = 16

    def tasks(self) -> Iterator[Secret]:
        rng = random.Random(self.options.seed)
        prompt = (
            f"I am thinking of a whole number from 1 to {self.options.largest}. "
            f"Find it with the `guess` tool. You have {self.options.guesses} guesses."
        )
        for _ in range(self.options.count):
            yield Secret(prompt=prompt, answer=rng.randint(1, self.options.largest))

    async def rollout(self, task: Secret, r: Rollout) -> None:
        guesses: list[int] = []
        r.info["guesses"] = guesses

        def over() -> bool:
            return task.answer in guesses or len(guesses) >= self.options.guesses

        async def guess(number: int) -> str:
            """Guess the number. The reply says whether it is correct, or whether the number is higher or lower."""
            if over():
                return "The game is over."
            guesses.append(number)
            return "correct" if number == task.answer else "higher" if task.answer > number else "lower"

        chat = r.chat(tools=[guess])
        await chat.send(task.prompt)
        if not over() and not r.stopped:
            await chat.send("You have not found it yet. Call the `guess` tool.")
        r.metrics["guesses"] = len(guesses)

    def reference_reply(self, task: Secret) -> list[Message]:
        function = {"name": "guess", "arguments": f'{{"number": {task.answer}}}'}
        return [{"content": None, "tool_calls": [{"id": "reference", "type": "function", "function": function}]}]

    @reward
    async def found(self, task: Secret, trace: Trace) -> bool:
        return task.answer in trace.info["guesses"]

    @group_reward(weight=0.5)
    async def fewest_guesses(self, task: Secret, traces: list[Trace]) -> list[bool]:
        counts = [len(trace.info["guesses"]) if trace.rewards["found"] else None for trace in traces]
        fewest = min((count for count in counts if count), default=0)
        return [count == fewest for count in counts]
