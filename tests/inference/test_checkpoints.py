"""A real model whose weights are swapped in mid-turn: each token's version names the checkpoint that sampled it."""

import asyncio
import subprocess
from itertools import groupby
from statistics import median

import aiohttp
import pytest

from rolloutd.clients import AsyncClient, Model
from tests.daemon import Daemon
from tests.rigs.llama import MODEL, PEERS, RIGS, forward_pass

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

ENV = """
from rolloutd.envs import Env, Task, reward

class Story(Env[Task]):
    async def rollout(self, task, r):
        chat = r.chat()
        await chat.send(task.prompt)
        await chat.send("Tell me a long story about its friend.")

    @reward
    def turns(self, task, trace):
        return len(trace.turns)
"""
TURN, PART, SWAPS = 32, 12, 4  # So each turn is aborted twice.
TOLERANCE = 1e-3


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Its URL, and the folder of its two checkpoints."""
    subprocess.run([RIGS / "torch.sh"], check=True)
    folder = tmp_path_factory.mktemp("checkpoints")
    command = [PEERS / "torch/bin/python", RIGS / "two_checkpoints.py", MODEL, folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}", folder
        finally:
            process.kill()


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    (env := tmp_path_factory.mktemp("env") / "story.py").write_text(ENV)
    with Daemon(env) as daemon:
        yield daemon


@pytest.mark.parametrize("route", ["labelled", "unlabelled", "callback"])
async def test_each_logprob_is_that_of_the_checkpoint_that_its_version_names(engine, daemon, route):
    url, folder = engine

    async def post(path, body=None):
        async with http.post(f"{url}/{path}", json=body, raise_for_status=True) as response:
            return await response.json()

    async def generate(prompts, sampling):
        choices = [(await post("v1/completions", sampling | {"prompt": ids}))["choices"][0] for ids in prompts]
        return [(each["token_ids"], each["logprobs"]["token_logprobs"], each["finish_reason"]) for each in choices]

    async def resume(version):
        await post(f"resume?version={version}" + f"&hold_after={PART}" * (version < SWAPS))
        # An engine's own label wins, so that trainer need not say.
        await client.resume(policy_version=None if route == "labelled" else version)

    source = {"generate": generate} if route == "callback" else {"base_url": f"{url}/{route}/v1"}
    model = Model("smol", tokens=True, tokenizer=MODEL, **source)
    async with aiohttp.ClientSession() as http, AsyncClient(daemon.address) as client:
        await resume(0)
        task = {"prompt": "Tell me a long story about a parrot."}
        rollout = asyncio.create_task(client.run_rollout(task, model=model, sampling={"max_tokens": TURN}))
        for version in range(1, SWAPS + 1):
            held = asyncio.create_task(post("held"))
            await asyncio.wait([held, rollout], return_when=asyncio.FIRST_COMPLETED)
            assert not rollout.done(), rollout.result()
            await client.pause()
            await post("pause")
            await client.pause(wait=True)
            await resume(version)
        trace = await rollout

    assert (trace.error, trace.reward, trace.usage.discarded_tokens) == (None, 2, 0)
    assert [turn.policy_version for turn in trace.turns] == [0, 2]
    [row] = trace.sequences()
    parts = [[(v, len(list(run))) for v, run in groupby(row.versions[turn.start : turn.end])] for turn in trace.turns]
    assert parts == [[(0, 12), (1, 12), (2, 8)], [(2, 12), (3, 12), (4, 8)]]
    assert [version >= 0 for version in row.versions] == list(map(bool, row.mask))

    computed = [forward_pass(row.token_ids, folder / name) for name in "01"]
    sampled = [(at, version) for at, version in enumerate(row.versions) if version >= 0]
    named = [abs(row.logprobs[at] - computed[version % 2][at]) for at, version in sampled]
    other = [abs(row.logprobs[at] - computed[1 - version % 2][at]) for at, version in sampled]
    apart = sum(gap > TOLERANCE for gap in other)
    print(f"{route}: {len(sampled)} tokens. The named checkpoint differs by at most {max(named):.1e}. ", end="")
    print(f"The other: least {min(other):.1e}, median {median(other):.2f}, over the tolerance for {apart}.")
    assert max(named) < TOLERANCE
    # A token that is all but certain has a logprob near 0 under both, so each token is judged by which is nearer.
    assert all(near < far for near, far in zip(named, other, strict=True))
    assert median(other) > 50 * TOLERANCE
