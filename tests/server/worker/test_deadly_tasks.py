"""A task that kills its worker, beside hundreds of long rollouts, with the deaths counted."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path

import pytest

from rolloutd.clients import AsyncClient
from rolloutd.server.access.keys import make_keys
from tests.daemon import Daemon, eventually
from tests.rigs.netns import loopback_only
from tests.server.cluster.test_joined import HOLDERS, Machine, broker, connected
from tests.server.stage import TOY
from tests.server.verifiers.rig import HERE, python_of

DEADLY = str(Path(__file__).with_name("deadly.py"))
NEIGHBOURS = 200


@pytest.fixture(scope="module")
def daemon():
    with Daemon(DEADLY, "--workers", "1") as running:
        yield running


async def count_deaths(daemon, client, stage, waiting_in="rollout", **fate):
    """Gives the culprit's error, the number of deaths, and the most attempts that a neighbour needed."""
    before = daemon.status()["envs"][0]["restarts"]
    neighbours = [stage.start(client, where=waiting_in) for _ in range(NEIGHBOURS)]
    await stage.started(NEIGHBOURS)
    error = (await stage.start(client, **fate)).error
    await eventually(lambda: daemon.status()["running"] == NEIGHBOURS)
    stage.open()
    traces = await asyncio.gather(*neighbours)
    assert [trace.reward for trace in traces] == [1.0] * NEIGHBOURS
    assert (error.code, error.retryable) == ("worker_died", False)
    return error, daemon.status()["envs"][0]["restarts"] - before, max(trace.attempts for trace in traces)


@pytest.mark.parametrize(
    ("how", "where", "waiting_in", "cause"),
    [
        ("exit", "rollout", "rollout", "exited with status 0"),
        ("segfault", "task", "rollout", "SIGSEGV"),
        ("sigkill", "rollout", "rollout", "SIGKILL"),
        ("segfault", "rollout", "reward", "SIGSEGV"),
        ("segfault", "reward", "reward", "SIGSEGV"),
        ("sigkill", "reward", "reward", "SIGKILL"),
        ("segfault", "to_thread", "reward", "SIGSEGV"),
    ],
)
async def test_three_deaths_find_it_and_neighbours_suffer_one(daemon, client, stage, how, where, waiting_in, cause):
    error, deaths, attempts = await count_deaths(daemon, client, stage, waiting_in, how=how, where=where)
    assert (deaths, attempts) == (3, 2)
    assert cause in error.cause
    await eventually(lambda: len(daemon.status()["workers"]) == 1)
    assert daemon.status()["ready"]


async def test_default_settings(stage):
    with Daemon(DEADLY) as daemon:
        async with AsyncClient(daemon.address) as client:
            assert (await count_deaths(daemon, client, stage, how="segfault"))[1:] == (3, 2)


@pytest.mark.rig
async def test_a_stalled_event_loop(stage):
    with Daemon(DEADLY, "--workers", "1", "--stall-timeout", "2") as daemon:
        async with AsyncClient(daemon.address) as client:
            error, deaths, attempts = await count_deaths(daemon, client, stage, how="stall")
    assert (deaths, attempts) == (3, 2)
    assert "stall_timeout" in error.cause


@pytest.mark.rig
async def test_a_death_that_names_nobody(stage):
    with Daemon(DEADLY, "--workers", "1") as daemon:
        async with AsyncClient(daemon.address) as client:
            _, deaths, _ = await count_deaths(daemon, client, stage, how="killed by a child")
    assert deaths <= 9


@pytest.mark.rig
async def test_kills_from_outside_fail_nobody(stage):
    with Daemon(DEADLY, "--workers", "1") as daemon:
        async with AsyncClient(daemon.address) as client:
            work = [stage.start(client, where=where) for where in ("rollout", "reward") * 8]
            for _ in range(10):
                await eventually(lambda: daemon.status()["running"] == len(work), 30)
                pids = {worker["pid"] for worker in daemon.workers() if worker["slots"]}
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                await eventually(lambda pids=pids: not pids & {worker["pid"] for worker in daemon.workers()})
            stage.open()
            assert {(trace.reward, trace.attempts > 10) for trace in await asyncio.gather(*work)} == {(1.0, True)}


@pytest.mark.rig
@pytest.mark.parametrize(("how", "cause"), [("segfault", "SIGSEGV"), ("stall", "stall_timeout")])
async def test_a_joined_machine_reports_the_culprit(tmp_path, stage, how, cause):
    make_keys(keys := tmp_path / "keys", HOLDERS)
    with broker(keys, DEADLY, "--stall-timeout", "2") as daemon, Machine(daemon, keys, DEADLY, "--workers", "1"):
        async with connected(daemon, keys) as client:
            error, deaths, _ = await count_deaths(daemon, client, stage, how=how)
    assert deaths == 3
    assert cause in error.cause


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_hosted_verifiers_environment(tmp_path):
    async def run(daemon):
        async with AsyncClient(daemon.address) as client:
            neighbours = [asyncio.create_task(client.run_rollout(2, model=TOY)) for _ in range(50)]
            await eventually(lambda: daemon.status()["running"] == 50)
            errors = [(await client.run_rollout(task, model=TOY)).error for task in (0, 1)]
            gate.touch()
            return errors, await asyncio.gather(*neighbours)

    gate = tmp_path / "gate"
    args = "verifiers:classic-deadly", "--python", python_of("0.2.0"), "--option", f"gate={gate}", "--workers", "1"
    variables = {"PYTHONPATH": str(HERE / "peers"), "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    with loopback_only(), Daemon(*args, env=variables) as daemon:
        errors, traces = asyncio.run(run(daemon))
        assert daemon.status()["envs"][0]["restarts"] == 6
    assert [error.code for error in errors] == ["worker_died"] * 2
    assert {(trace.reward, trace.attempts) for trace in traces} == {(1.0, 3)}
