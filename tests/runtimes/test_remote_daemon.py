# ruff: noqa: F401, F811
"""The container and prime runtimes under a real daemon."""

import asyncio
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
from tests.runtimes.served import HUMANEVAL, TOY, WHOLE, check_humaneval, end, hold
from tests.shared_data import shared

pytestmark = pytest.mark.rig

ERRANDS = Path(__file__).with_name("remote_env.py")
HOLD = {"prompt": "-", "command": "sleep 600"}


@dataclass
class Rig:
    config: Path
    labels: Callable[[], dict[str, dict[str, str]]]  # of each sandbox that exists, by its id

    def daemon(self, env, *arguments, **options):
        return Daemon(env, "-c", self.config, *arguments, **options)

    def ids(self):
        return set(self.labels())

    async def hold(self, client, count):
        return await hold(client, HOLD, count, self.ids)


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


@pytest.mark.slow  # tests/envs/builtin/test_code_and_shell_remote.py takes a sample.
@pytest.mark.timeout(1200)
async def test_humaneval_canonical_solutions_all_pass_and_empty_bodies_none(rig):
    with rig.daemon("code", "--tasks", shared(HUMANEVAL), "--workers", "1:1") as daemon:
        await check_humaneval(daemon, WHOLE, WHOLE)


async def test_an_agent_reaches_the_model_and_a_workers_death_sweeps_its_sandboxes_and_no_others(rig):
    with rig.daemon(ERRANDS, "--workers", "2:2") as daemon, ScriptedEndpoint(lambda body: "hi") as endpoint:
        async with AsyncClient(daemon.address) as client:
            trace = await client.run_rollout(0, model=Model("scripted", endpoint.url))
            assert (trace.error, trace.completion) == (None, "hi")
            await eventually(lambda: not rig.ids())

            rollouts, held = await rig.hold(client, 2)
            await eventually(lambda: daemon.status()["sandboxes"] == 2)
            victim = daemon.workers()[0]
            doomed = {each for each, labels in rig.labels().items() if labels["rolloutd.worker"] == victim["id"]}
            assert len(doomed) == 1
            os.kill(victim["pid"], signal.SIGKILL)
            await eventually(lambda: "swept sandboxes" in daemon.log())
            assert rig.ids() & held == held - doomed
            await end(rollouts)
            await eventually(lambda: not rig.ids())


@pytest.mark.slow  # Its parts run apart: the daemon's in test_daemon.py, and each runtime's sweep in its own file.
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
