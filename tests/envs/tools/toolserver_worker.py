"""A real Runner whose environment runs whatever a test gives it."""

import itertools
import json
from contextlib import asynccontextmanager

from rolloutd.envs import Env, Task, reward
from rolloutd.envs.load.loading import load_env
from rolloutd.envs.load.settings import EnvSettings
from rolloutd.envs.run.runner import Runner
from rolloutd.inference.engine import Inference
from rolloutd.inference.settings import InferenceSettings
from rolloutd.protocol.job import Job
from rolloutd.protocol.messages import ModelSpec, RunRequest
from rolloutd.runtimes.manager import Sandboxes
from rolloutd.runtimes.owner import Owner
from rolloutd.runtimes.settings import RuntimeSettings
from tests.endpoint import ScriptedEndpoint


class Scripted(Env[Task]):
    steps = {}
    rewards = {}

    def tasks(self):
        return [Task(prompt="unused")]

    async def rollout(self, task, r):
        await self.steps[r.trace.id.rpartition("-")[0]](r)

    @reward
    async def scripted(self, task, trace, r):
        score = self.rewards.get(r.trace.id.rpartition("-")[0])
        return await score(r) if score else 1.0


def make_the_calls(body):
    """A model that makes the calls listed in the user's message, in one turn."""
    if any(message["role"] == "tool" for message in body["messages"]):
        return "done"
    calls = json.loads(body["messages"][-1]["content"])
    return {
        "content": None,
        "tool_calls": [
            {"id": f"c{i}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for i, (name, arguments) in enumerate(calls)
        ],
    }


async def model_calls(r, tools, *calls):
    """What the model is told, when it makes `calls`: pairs of a name and arguments."""
    chat = r.chat(tools=tools)
    await chat.send(json.dumps(calls))
    return [message["content"] for message in chat.messages if message["role"] == "tool"]


class Worker:
    ids = itertools.count()

    def __init__(self, runner, env, endpoint, folder):
        self.runner, self.env, self.endpoint, self.folder = runner, env, endpoint, folder

    def job(self, step=None, score=None, n=1, **fields):
        request = RunRequest(model=ModelSpec("scripted", self.endpoint.url), **fields)
        job = Job(f"j{next(self.ids)}", request, task_idx=0, n=n, grouped=n > 1)
        self.env.steps[job.id], self.env.rewards[job.id] = step, score
        return job

    async def run(self, step, score=None):
        [trace] = await self.runner.run(self.job(step, score))
        return trace

    async def value(self, step):
        """What `step(r)` returns, in a rollout that must succeed."""
        values = []

        async def keep(r):
            values.append(await step(r))

        trace = await self.run(keep)
        assert trace.error is None, trace.error
        return values[0]

    async def told(self, tools, *calls):
        return await self.value(lambda r: model_calls(r, tools, *calls))

    def rollout_folders(self):
        return [path for path in self.folder.glob("tools-*/*") if path.is_dir()]


@asynccontextmanager
async def tool_worker(run_dir):
    runtime, owner = RuntimeSettings(runtime="subprocess"), Owner("d1", "w1", run_dir)
    loaded = load_env("scripted", EnvSettings(env=f"{__name__}:Scripted"), runtime)
    inference, sandboxes = Inference(InferenceSettings()), Sandboxes(runtime, owner)
    with ScriptedEndpoint(make_the_calls) as endpoint:
        try:
            async with Runner(loaded, inference, sandboxes, owner) as runner:
                yield Worker(runner, loaded.env, endpoint, owner.folder)
        finally:
            await sandboxes.aclose()
            await inference.aclose()
