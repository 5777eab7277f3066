"""The rough day's work, written for rolloutd. The release runs it too."""

import renderers  # noqa: F401
from rough_work import use_tool
from transformers import AutoTokenizer, PreTrainedTokenizerFast  # noqa: F401  So that workers fork with them loaded.

from rolloutd.envs import Env, Rollout, Task, reward
from rolloutd.protocol import Trace


class Errand(Task):
    seed: int
    turns: int
    poison: bool


class Errands(Env[Errand]):
    async def rollout(self, task: Errand, r: Rollout) -> None:
        chat, message = r.chat(), task.prompt
        for turn in range(task.turns):
            await chat.send(message)
            message = await use_tool(task.seed, turn, task.poison)

    @reward
    def turns(self, task: Errand, trace: Trace) -> float:
        return len(trace.turns)
