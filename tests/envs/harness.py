"""A real Runner in the test's own loop, in front of a scripted endpoint."""

import asyncio
from contextlib import asynccontextmanager

from rolloutd.envs import Env, Task
from rolloutd.envs.load.loading import load_class
from rolloutd.envs.load.settings import EnvSettings
from rolloutd.envs.run.local import local_runner
from rolloutd.inference.engine import Inference
from rolloutd.inference.settings import InferenceSettings
from rolloutd.protocol.job import Job
from rolloutd.protocol.messages import ModelSpec, RunRequest
from rolloutd.runtimes.settings import RuntimeSettings
from tests.endpoint import ScriptedEndpoint, echo

RUNTIME = RuntimeSettings(runtime="subprocess")


class Base(Env[Task]):
    def tasks(self):
        return [Task(prompt="hello"), Task(prompt="goodbye")]


def load(cls, runtime=RUNTIME, **settings):
    return load_class("test", cls, EnvSettings(env="test", **settings), runtime)


class Served:
    def __init__(self, runner, endpoint):
        self.runner = runner
        self.endpoint = endpoint

    def job(self, task=0, n=1, *, grouped=None, timeout=None, **request):
        by_index = isinstance(task, int)
        model = ModelSpec("policy", self.endpoint.url)
        return Job(
            "job",
            RunRequest(model, task=None if by_index else task, **request),
            task if by_index else None,
            n,
            grouped=n > 1 if grouped is None else grouped,
            deadline=timeout and asyncio.get_running_loop().time() + timeout,
        )

    async def group(self, task=0, n=1, **options):
        return await self.runner.run(self.job(task, n, **options))

    async def one(self, task=0, **options):
        (trace,) = await self.group(task, **options)
        return trace

    async def score(self, traces, **options):
        return await self.runner.score(self.job(n=len(traces), traces=traces, **options))


@asynccontextmanager
async def serve(cls, reply=echo, **settings):
    with ScriptedEndpoint(reply) as endpoint:
        async with local_runner(load(cls, **settings), Inference(InferenceSettings(retries=0)), RUNTIME) as runner:
            yield Served(runner, endpoint)


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)
