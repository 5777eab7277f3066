"""An environment with a task for each thing that a recording must keep, or keep out."""

import base64
import os

from rolloutd.envs import Env, Task, reward

RED_DOT = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
KINDS = PLAIN, FAILING, FATAL, LEAKY, DUEL, REWRITTEN, PICTURED, LARGE = range(8)


class Scene(Task):
    kind: int
    answer: str = "5"
    note: str = ""


def look(side: int) -> bytes:
    """Take a picture."""
    return base64.b64decode(RED_DOT)


class Studio(Env[Scene]):
    required_secrets = ("STUDIO_SECRET",)

    def tasks(self):
        notes = {LEAKY: os.environ["STUDIO_SECRET"], LARGE: "n" * 100_000}
        return [Scene(prompt="What is 2 + 3?", kind=kind, note=notes.get(kind, "")) for kind in KINDS]

    async def rollout(self, task, r):
        if task.kind == FATAL:
            os._exit(9)
        if task.kind == DUEL:
            for name in ("white", "black"):
                await r.chat(name=name).send(f"You are {name}. {task.prompt}")
            await r.chat(name="umpire", trained=False).send("Who won?")
            return
        chat = r.chat(tools=[look] if task.kind == PICTURED else [])
        await chat.send(task.prompt)
        if task.kind == REWRITTEN:
            chat.messages[-1] = {"role": "assistant", "content": "(summarized)"}
            await chat.send("And what is 1 + 4?")
        if task.kind == FAILING and r.trace.id.endswith("-0"):
            raise RuntimeError("no answer from postgres://studio:hunter2-hunter2@db/scenes")
        if task.kind == LEAKY:
            r.info["seen"] = [task.note, *os.environ.get("STUDIO_LEAKS", "").split()]

    @reward
    def correct(self, task, trace):
        return {"white": 1.0, "black": 0.0} if task.kind == DUEL else float(trace.completion == task.answer)
