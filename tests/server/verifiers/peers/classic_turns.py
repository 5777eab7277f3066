"""A classic verifiers environment of several turns, with a group reward. Task 1 names its process in a prompt."""

import os

import verifiers as vf
from datasets import Dataset


class Turns(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **_):
        names_process = state["answer"] == "differs" and len(messages) == 2
        prompt = f"process {os.getpid()}" if names_process else "second"
        return [vf.UserMessage(content=prompt)]

    @vf.stop
    async def has_ended(self, state):
        return len(state["trajectory"]) == (3 if state["answer"] == "differs" else 2)


def together(completions):
    return [1.0] * len(completions)


def load_environment():
    rows = [{"question": "first", "answer": answer} for answer in ("same", "differs")]
    return Turns(dataset=Dataset.from_list(rows), rubric=vf.Rubric(funcs=[together]))
