# ruff: noqa: F401, F811
"""The container and prime runtimes under a real daemon."""

import asyncio
import gzip
import json
import os
import random
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from rolloutd.clients import AsyncClient, Model
from tests.daemon import Daemon, eventually
from tests.endpoint import ScriptedEndpoint
from tests.rigs.podman import podman
from tests.rigs.prime import prime
from tests.shared_data import shared

pytestmark = pytest.mark.rig

ERRANDS = Path(__file__).with_name("remote_env.py")
HOLD = {"prompt": "-", "command": "sleep 600"}
TOY = Model("toy")


@dataclass
class Rig:
    config: Path
    labels: Callable[[], dict[str, dict[str, str]]]  # of each sandbox that exists, by its id

    def daemon(self, env, *arguments, **options):
        return Daemon(env, "-c", self.config, *arguments, **options)

    def ids(self):
        return set(self.labels())

    async def hold(self, client, count):
        """Start rollouts that stay in their sandboxes. Gives their tasks, and the sandboxes' ids."""
        before = self.ids()
        rollouts = [asyncio.create_task(client.run_rollout(HOLD, model=TOY)) for _ in range(count)]
        await eventually(lambda: len(self.ids() - before) == count)
        return rollouts, self.ids() - before


@pytest.fixture(params=["container", "prime"])
def rig(request, tmp_path):
    if request.param == "container":
        podman = request.getfixturevalue("podman")
        options = f'url = "{podman.url}"\nimage = "{podman.image}"'

        def labels():
            return {each["Id"]: each["Labels"] for each in podman.containers()}
    else:
        prime = request.getfixturevalue("prime")
        options = "poll_interval = 0.2"

        def labels():
            return {each.id: dict(label.split("=") for label in each.request["labels"]) for each in prime.live}

    config = tmp_path / "rolloutd.toml"
    config.write_text(f'[sandbox]\nruntime = "{request.param}"\n[sandbox.options.{request.param}]\n{options}\n')
    yield Rig(config, labels)
    assert labels() == {}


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


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("step", [41, pytest.param(1, marks=pytest.mark.slow)], ids=["sample", "whole"])
async def test_humaneval_canonical_solutions_all_pass_and_empty_bodies_none(rig, step):
    path = shared("data/HumanEval.jsonl.gz")
    solutions = {
        row["prompt"]: row["canonical_solution"]
        for row in map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
    }
    indices = range(0, 164, step)
    with rig.daemon("code", "--tasks", path, "--workers", "1:1") as daemon:
        assert await rewards(daemon, indices, solutions.__getitem__) == [1] * len(indices)
        assert await rewards(daemon, indices, lambda prompt: "") == [0] * len(indices)


async def test_code_that_runs_wild_scores_0_and_leaves_the_daemon_well(rig):
    task = {"prompt": "def f():\n", "entry_point": "f", "test": "def check(f):\n    assert f() == 1\n"}
    replies = ["while True: pass", "hog = []\nwhile True: hog.append(b'x' * 2**25)", "while True: print('x' * 9999)"]
    replies += ["import os; os._exit(0)"]
    tasks = rig.config.with_name("tasks.jsonl")
    tasks.write_text(json.dumps(task))
    limits = ["--option", "timeout=1", "--option", "memory=128MiB"]
    with rig.daemon("code", "--tasks", tasks, *limits, "--workers", "1:1") as daemon:
        assert await rewards(daemon, [0] * 4, lambda prompt: replies.pop()) == [0] * 4
        assert await rewards(daemon, [0], lambda prompt: "return 1") == [1]


async def test_an_agent_with_no_network_reaches_the_model(rig):
    with rig.daemon(ERRANDS, "--workers", "1:1") as daemon, ScriptedEndpoint(lambda body: "hi") as endpoint:
        async with AsyncClient(daemon.address) as client:
            traces = await client.run_group(0, n=2, model=Model("scripted", endpoint.url))
    assert [(trace.error, trace.completion) for trace in traces] == [(None, "hi")] * 2


async def test_a_workers_death_sweeps_its_sandboxes_and_no_others(rig):
    with rig.daemon(ERRANDS, "--workers", "2:2") as daemon:
        async with AsyncClient(daemon.address) as client:
            rollouts, held = await rig.hold(client, 4)
            await eventually(lambda: daemon.status()["sandboxes"] == 4)
            victim = daemon.workers()[0]
            doomed = {each for each, labels in rig.labels().items() if labels["rolloutd.worker"] == victim["id"]}
            assert len(doomed) == 2
            os.kill(victim["pid"], signal.SIGKILL)
            await eventually(lambda: "swept sandboxes" in daemon.log())
            assert rig.ids() & held == held - doomed
            await end(rollouts)
            await eventually(lambda: not rig.ids())


async def test_a_start_sweeps_a_dead_predecessor_and_never_a_live_neighbour(rig):
    with (
        rig.daemon(ERRANDS, "--workers", "1:1") as neighbour,
        rig.daemon(ERRANDS, "--workers", "1:1", state_dir=neighbour.state_dir) as daemon,
    ):
        async with AsyncClient(neighbour.address) as theirs:
            running, spared = await rig.hold(theirs, 1)
            async with AsyncClient(daemon.address) as ours:
                lost, left = await rig.hold(ours, 2)
                daemon.kill()
                await end(lost)
            assert rig.ids() == spared | left
            daemon.start()
            await eventually(lambda: "swept sandboxes" in daemon.log())
            assert rig.ids() == spared and not running[0].done()
            await end(running)


@pytest.mark.parametrize("rig", ["container"], indirect=True)
async def test_a_killed_daemons_containers_stop_with_no_sweep(rig, podman):
    def states():
        return [each["State"] for each in podman.containers()]

    with rig.daemon(ERRANDS, "--workers", "1:1") as daemon:
        async with AsyncClient(daemon.address) as client:
            rollouts, [container] = await rig.hold(client, 1)
            await eventually(lambda: states() == ["running"] and "sleep 600" in podman.run("top", container, "args"))
            daemon.kill()
            await end(rollouts)
        await eventually(lambda: states() in (["exited"], ["stopped"]))
    podman.run("rm", container)


@pytest.mark.slow
@pytest.mark.timeout(1200)
async def test_random_cancels_and_worker_kills_leave_no_sandbox(rig):
    chance = random.Random(0)
    turns = asyncio.Semaphore(8)

    async def one(number, patience):
        async with turns:
            if number % 25 == 12 and (workers := daemon.workers()):
                os.kill(workers[0]["pid"], signal.SIGKILL)
            with suppress(TimeoutError):
                rollout = client.run_rollout({"prompt": "-", "command": "sleep 600 & sleep 0.2"}, model=TOY)
                return (await asyncio.wait_for(rollout, patience)).reward

    with rig.daemon(ERRANDS, "--workers", "2:2") as daemon:
        async with AsyncClient(daemon.address) as client:
            results = await asyncio.gather(*(one(n, chance.choice([None, chance.uniform(0, 2)])) for n in range(100)))
            assert set(results) == {1, None}
            await eventually(lambda: not rig.ids() and daemon.status()["sandboxes"] == 0, timeout=600)
