"""The pool keeps serving while workers drain, and uses the workers that it has."""

import asyncio
import contextlib
from pathlib import Path

import pytest

from rolloutd.clients import AsyncClient
from tests.daemon import Daemon, eventually, rolloutd
from tests.server.stage import PUPPET, TOY, Stage

pytestmark = pytest.mark.lengthy

UNWELL = Path(__file__).with_name("unwell.py")
PATIENCE = 10


@contextlib.asynccontextmanager
async def served(*args):
    with Daemon(*args) as daemon:
        async with AsyncClient(daemon.address) as client:
            others = asyncio.all_tasks()
            try:
                yield daemon, client
            finally:
                if left := [task for task in asyncio.all_tasks() - others if task.cancel()]:
                    await asyncio.wait(left)


def pids(daemon, state="ready"):
    return {worker["pid"] for worker in daemon.workers(state)}


async def expect_service(daemon, client, reward=1):
    trace = await client.run_rollout({}, model=TOY, timeout=PATIENCE)
    assert trace.reward == reward, trace.error
    await eventually(lambda: daemon.status()["ready"] and daemon.workers(), PATIENCE)


async def expect_the_stragglers_to_finish(stage, stragglers):
    stage.open()
    assert [(trace.error, trace.attempts) for trace in await asyncio.gather(*stragglers)] == [(None, 1)] * len(
        stragglers
    )


async def test_short_rollouts_are_served_while_stragglers_hold_recycled_workers(stage):
    async with served(PUPPET, "--workers", "1", "--recycle-after", "3") as (daemon, client):
        stragglers = []
        for _ in range(5):
            stragglers.append(stage.start(client))
            await stage.started(len(stragglers))
            await expect_service(daemon, client)
            await expect_service(daemon, client)
        await expect_the_stragglers_to_finish(stage, stragglers)
        await eventually(lambda: len(daemon.status()["workers"]) == 1)


async def test_short_rollouts_are_served_while_stragglers_hold_workers_with_hung_rewards(stage):
    async with served(f"{UNWELL}:Hanging", "--workers", "1") as (daemon, client):
        stragglers, scoring = [], 0
        for _ in range(3):
            stragglers.append(stage.start(client, then="straggle"))
            await stage.started(len(stragglers))
            hung = await client.run_rollout({"then": "hang"}, model=TOY)
            assert hung.error.code == "reward_timeout"
            scoring += 0.99 * hung.timings.scoring
            # The beat that reports those seconds also reports the hung thread.
            await eventually(lambda least=scoring: daemon.status()["envs"][0]["seconds"].get("scoring", 0) >= least)
            await expect_service(daemon, client)
        await expect_the_stragglers_to_finish(stage, stragglers)


async def test_a_third_reload_succeeds_while_stragglers_hold_the_workers_of_the_others(tmp_path, stage):
    file, source = tmp_path / "edited.py", Path(PUPPET).read_text()
    file.write_text(source)
    async with served(file, "--workers", "1") as (daemon, client):
        stragglers = []
        for version in (10, 100, 1000):
            stragglers.append(stage.start(client))
            await stage.started(len(stragglers))
            file.write_text(source.replace("VERSION = 1.0", f"VERSION = {version}.0"))
            reloaded = await asyncio.to_thread(rolloutd, "reload", "--connect", daemon.address, timeout=2 * PATIENCE)
            assert reloaded.returncode == 0, reloaded.stderr
            await expect_service(daemon, client, reward=version)
        await expect_the_stragglers_to_finish(stage, stragglers)


async def test_a_worker_that_drains_because_the_pool_shrank_is_taken_back_when_it_grows(tmp_path_factory):
    first, stragglers, second = (Stage(tmp_path_factory.mktemp("stage")) for _ in range(3))
    async with served(PUPPET, "--workers", "1:2", "--slots", "8", "--shrink-after", "0.3") as (daemon, client):
        work = [stragglers.start(client), *(first.start(client) for _ in range(7))]
        await first.started(7)
        await eventually(lambda: len(pids(daemon)) == 2)
        work.append(stragglers.start(client))
        both = set(await stragglers.started(2))
        assert both == pids(daemon)

        first.open()
        await eventually(lambda: pids(daemon, "draining"))
        work += [second.start(client) for _ in range(12)]
        await eventually(lambda: len(pids(daemon)) == 2)
        assert pids(daemon) == both
        assert set(await second.started(12)) == both

        second.open()
        await expect_the_stragglers_to_finish(stragglers, work)


@pytest.mark.parametrize("n", [None, 8], ids=["rollouts", "groups"])
async def test_a_burst_is_spread_over_the_workers_that_start_for_it(stage, n):
    async with served(PUPPET, "--workers", "1:4") as (daemon, client):
        work = [stage.start(client, n) for _ in range(512 // (n or 1))]
        await stage.started(512)
        await eventually(lambda: len(daemon.workers()) == 4)
        assert [worker["slots"] for worker in daemon.workers()] == pytest.approx([128] * 4, abs=16)
        stage.open()
        await asyncio.gather(*work)


async def test_a_worker_with_no_free_descriptor_beats_on(stage):
    async with served(f"{UNWELL}:Unwell", "--workers", "1", "--stall-timeout", "3") as (daemon, client):

        def env():
            return daemon.status()["envs"][0]

        work = stage.start(client, then="use every descriptor")
        await eventually(lambda: env()["phases"].get("scoring") or env()["restarts"])  # Only a beat tells a phase.
        assert env()["restarts"] == 0, daemon.log()
        stage.open()
        assert ((await work).reward, (await work).attempts) == (1, 1)
        await eventually(lambda: not env()["phases"].get("scoring") and env()["seconds"].get("scoring"), PATIENCE)
        assert env()["restarts"] == 0
