"""What the tests of sandboxes under a real daemon share."""

import asyncio
import gzip
import json

from rolloutd.clients import AsyncClient, Model
from tests.daemon import eventually
from tests.endpoint import ScriptedEndpoint
from tests.shared_data import shared

TOY = Model("toy")
HUMANEVAL = "data/HumanEval.jsonl.gz"
WHOLE = range(164)
SAMPLE = (32, 38, 50)  # Their tests use the prompt's helpers.


async def hold(client, task, count, existing):
    """Start rollouts that stay in their sandboxes. Gives their tasks, and what they added to `existing()`."""
    before = set(existing())
    rollouts = [asyncio.create_task(client.run_rollout(task, model=TOY)) for _ in range(count)]
    await eventually(lambda: len(set(existing()) - before) == count)
    return rollouts, set(existing()) - before


async def end(rollouts):
    for rollout in rollouts:
        rollout.cancel()
    await asyncio.gather(*rollouts, return_exceptions=True)


async def rewards(daemon, indices, reply):
    turns = asyncio.Semaphore(4)

    async def one(index):
        async with turns:
            trace = await client.run_rollout(index, model=Model("scripted", endpoint.url))
        assert trace.error is None, trace.error
        return trace.reward

    with ScriptedEndpoint(lambda body: reply(body["messages"][-1]["content"])) as endpoint:
        async with AsyncClient(daemon.address) as client:
            return await asyncio.gather(*map(one, indices))


def humaneval():
    return [json.loads(line) for line in gzip.decompress(shared(HUMANEVAL).read_bytes()).splitlines()]


async def check_humaneval(daemon, solved, empty):
    solutions = {row["prompt"]: row["canonical_solution"] for row in humaneval()}
    assert await rewards(daemon, solved, solutions.__getitem__) == [1] * len(solved)
    assert await rewards(daemon, empty, lambda prompt: "") == [0] * len(empty)
