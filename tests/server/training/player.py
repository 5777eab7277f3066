"""An environment of several turns, whose task says what happens between them."""

import asyncio
import os
import sys
import time
from pathlib import Path

from rolloutd.clients import Model
from rolloutd.envs import Env, Limit, SandboxSpec, Task, group_reward, reward

SERVICE = Limit("service", concurrency=2)
PACED = Limit("paced", rate=10)

AGENT = """
import json, os, urllib.request
messages = []
for turn in range(3):
    messages.append({"role": "user", "content": f"agent {turn}"})
    body = json.dumps({"messages": messages, "user": os.urandom(4).hex()}).encode()
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "content-type": "application/json"}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    messages.append(json.load(urllib.request.urlopen(request))["choices"][0]["message"])
"""

# It has a time-out of its own, and exits with status 0 when its tries are used up.
IMPATIENT = """
import json, os, sys, urllib.request
headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "content-type": "application/json"}
def ask(prompt, timeout):
    body = json.dumps({"messages": [{"role": "user", "content": prompt}]}).encode()
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    urllib.request.urlopen(request, timeout=timeout).read()
ask("first", None)
for attempt in range(int(sys.argv[1])):
    open(sys.argv[2], "a").write(".")
    try:
        ask("second", 0.05 if attempt < 40 else 30)
        break
    except TimeoutError:
        pass
"""


class Game(Task):
    prompt: str = "turn"
    turns: int = 1
    differs_from: int | None = None  # The turn from which prompts name the worker's process.
    then: str | None = None
    notes: Path | None = None
    agent_timeout: float | None = None
    agent_tries: int | None = None
    judge_limits: dict | None = None


def use(task):
    began = time.monotonic()
    time.sleep(0.1)
    with task.notes.open("a") as notes:
        notes.write(f"{os.getpid()} {began} {time.monotonic()}\n")


class Player(Env[Game]):
    sandbox = SandboxSpec(network="open")

    async def rollout(self, task, r):
        async def sleep() -> str:
            """Never answers."""
            await asyncio.Future()

        member = r.info["member"] = int(r.trace.id.rpartition("-")[2])
        if task.judge_limits:
            await r.chat(trained=False, model=Model("toy", **task.judge_limits)).send("1 + 1")
        elif task.then == "in a sandbox":
            async with r.sandbox():
                await r.chat().send(task.prompt)
        elif task.agent_timeout:
            await r.run_agent([sys.executable, "-c", AGENT], timeout=task.agent_timeout)
        elif task.agent_tries:
            await r.run_agent([sys.executable, "-c", IMPATIENT, str(task.agent_tries), task.notes])
        else:
            chat = r.chat(tools=[sleep] if task.then == "has a tool" else [])
            for turn in range(task.turns):
                where = os.getpid() if task.differs_from is not None and turn >= task.differs_from else ""
                await chat.send(f"{task.prompt} {turn} of {member} {where}".strip())
        if task.then == "hangs":
            await asyncio.Future()
        r.info["wrapped_up"] = True

    @reward
    async def done(self, task):
        if task.then in ("service", "paced"):
            async with SERVICE if task.then == "service" else PACED:
                await asyncio.to_thread(use, task)
        return 1.0

    @reward(weight=0)
    def plain(self, task):
        if task.then == "service, in a thread":
            with SERVICE:
                use(task)
        return 0.0


class Hurried(Player):
    reward_timeout = 1.5


class Ranked(Player):
    @group_reward
    async def peers(self, traces):
        return [len(traces)] * len(traces)


class Once(Player):
    repeatable = False
