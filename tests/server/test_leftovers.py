"""A process ends with the work that started it, and no sooner."""

import asyncio
import contextlib
import json
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from rolloutd.clients import AsyncClient, Model
from tests.daemon import Daemon, alive, eventually
from tests.endpoint import ScriptedEndpoint, tool_call
from tests.server.stage import PUPPET, TOY

SPAWNER = Path(__file__).with_name("spawner.py")
PATIENCE = 10


@pytest.fixture(scope="module")
def daemon():
    with Daemon(SPAWNER, "--workers", "1") as running:
        yield running


def start(client, folder, where, model=TOY, **options):
    return asyncio.create_task(client.run_rollout({"folder": str(folder), "where": where}, model=model, **options))


async def started_in(folder):
    await eventually((folder / "started").exists, PATIENCE)
    return {file.stem: int(file.read_text()) for file in folder.glob("*.pid")}


@pytest.fixture
async def expect_an_end(client, tmp_path, tmp_path_factory):
    """Checks that the processes in `tmp_path` end, while those of `setup()` and of another rollout live on."""
    elsewhere = tmp_path_factory.mktemp("neighbour")
    services = (await start(client, elsewhere, "nowhere")).info["services"]
    neighbour = start(client, elsewhere, "rollout")
    spared = [*services, *(await started_in(elsewhere)).values()]

    async def expect():
        doomed = await started_in(tmp_path)
        with contextlib.suppress(AssertionError):  # The next line names them.
            await eventually(lambda: not any(map(alive, doomed.values())), PATIENCE)
        assert sorted(name for name, pid in doomed.items() if alive(pid)) == []
        assert (await start(client, elsewhere, "nowhere")).info["services"] == services
        assert all(map(alive, spared))

    yield expect
    neighbour.cancel()


async def test_the_processes_of_a_reward_end_when_it_times_out(client, tmp_path, expect_an_end):
    assert (await start(client, tmp_path, "reward")).error.code == "reward_timeout"
    await expect_an_end()


async def test_the_processes_of_a_tool_end_when_it_times_out_though_the_rollout_goes_on(
    client, tmp_path, expect_an_end
):
    with ScriptedEndpoint(lambda body: tool_call("build") if len(body["messages"]) == 1 else "too slow") as endpoint:
        work = start(client, tmp_path, "tool", Model("m", endpoint.url))
        await eventually(lambda: len(endpoint.requests) == 2)
        assert "did not finish" in endpoint.requests[1]["messages"][-1]["content"]
        try:
            await expect_an_end()
        finally:
            (tmp_path / "go").touch()
            trace = await work
        assert trace.reward == 1


async def test_the_processes_of_a_rollout_end_when_it_is_cancelled(client, tmp_path, expect_an_end):
    work = start(client, tmp_path, "rollout")
    await started_in(tmp_path)
    work.cancel()
    await expect_an_end()


async def test_the_processes_of_a_rollout_end_at_its_deadline(client, tmp_path, expect_an_end):
    assert (await start(client, tmp_path, "rollout", timeout=1)).error.code == "deadline"
    await expect_an_end()


@pytest.mark.skipif(not shutil.which("prlimit"), reason="prlimit is not installed")
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
async def test_under_a_finite_limit_on_locks_descendants_end_with_the_daemon_and_the_log_warns(ending):
    with Daemon(PUPPET, "--workers", "1", prefix=["prlimit", "--locks=1024:1024"]) as daemon:
        async with AsyncClient(daemon.address) as client:
            await client.run_rollout({"then": "daemonize"}, model=TOY)
        await eventually(lambda: any(process.name() == "sleep" for process in daemon.descendants()))
        descendants = daemon.descendants()
        try:
            daemon.process.send_signal(ending)
            daemon.process.wait(60)
            await eventually(lambda: not any(map(alive, descendants)), PATIENCE)
        finally:
            for process in descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        about_locks = [json.loads(line) for line in daemon.log().splitlines() if "RLIMIT_LOCKS" in line]
        assert "warning" in [line["level"] for line in about_locks]
