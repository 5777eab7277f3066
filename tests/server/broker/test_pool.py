import asyncio
import os
import signal

import psutil
import pytest

from rolloutd.clients import AsyncClient, BadRequest
from tests.daemon import Daemon, eventually, free_port, rolloutd
from tests.server.stage import PUPPET, TOY


async def test_a_group_of_eight_and_six_rollouts_leave_eight_and_six_slots(daemon, client, stage):
    work = [stage.start(client, 8)]
    await stage.started(8)
    work += [stage.start(client) for _ in range(6)]
    await stage.started(14)
    status = daemon.status()
    assert sorted(worker["slots"] for worker in status["workers"]) == [6, 8]
    assert (status["running"], status["queued"]) == (14, 0)
    stage.open()
    group, *singles = await asyncio.gather(*work)
    assert [trace.reward for trace in group + singles] == [1.0] * 14


async def test_health_is_answered_while_every_worker_is_frozen(daemon, client):
    pids = [worker["pid"] for worker in daemon.workers()]
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        assert (await client.health()).ready
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


async def test_thousands_of_requests_share_a_socket_and_each_gets_its_own_reply(client):
    traces = await asyncio.gather(*(client.run_rollout({"prompt": str(n)}, model=TOY) for n in range(3000)))
    assert [trace.task["prompt"] for trace in traces] == [str(n) for n in range(3000)]
    assert len({trace.info["random"] for trace in traces}) == 3000  # Forks do not share a seed.


def test_workers_are_forks_of_a_template_with_one_thread_and_all_have_titles(daemon):
    worker = psutil.Process(daemon.workers()[0]["pid"])
    template = worker.parent()
    assert (template.num_threads(), template.ppid()) == (1, daemon.pid)
    titles = [" ".join(process.cmdline()) for process in (template.parent(), template, worker)]
    assert [title.split()[:3] for title in titles] == [
        ["rolloutd:", role, "puppet"] for role in ("serve", "template", "worker")
    ]


def test_status_prints_a_table(daemon):
    shown = rolloutd("status", "--connect", daemon.address).stdout
    assert shown.startswith("ready\n")
    assert all(str(worker["pid"]) in shown for worker in daemon.workers())


async def test_a_burst_grows_the_pool_and_quiet_shrinks_it(stage):
    address = f"tcp://127.0.0.1:{free_port()}"
    with Daemon(PUPPET, "--workers", "1:3", "--slots", "2", "--shrink-after", "0.3", address=address) as daemon:
        async with AsyncClient(address) as client:
            work = [stage.start(client) for _ in range(24)]
            assert len(set(await stage.started(24))) == 3
            stage.open()
            await asyncio.gather(*work)
        await eventually(lambda: len(daemon.descendants()) == 2)
        assert len(daemon.workers()) == 1


async def test_each_environment_has_its_own_workers_and_limits(tmp_path, stage):
    config = tmp_path / "rolloutd.toml"
    config.write_text(f"[envs.small]\nenv = '{PUPPET}'\nworkers = 1\nmax_slots = 1\n[envs.arithmetic]\nworkers = 2\n")
    with Daemon("-c", config) as daemon:
        assert sorted(worker["env"] for worker in daemon.workers()) == ["arithmetic", "arithmetic", "small"]
        async with AsyncClient(daemon.address) as client:
            held = [stage.start(client, options={"env": "small"}) for _ in range(3)]
            assert (await client.run_rollout(0, model=TOY, env="arithmetic")).error is None
            assert (await client.status()).queued == 2
            with pytest.raises(BadRequest, match="one of: small, arithmetic"):
                await client.info()
            stage.open()
            await asyncio.gather(*held)


async def test_an_environment_that_starts_threads_gets_spawned_workers(tmp_path):
    file = tmp_path / "threaded.py"
    with open(PUPPET) as source:
        file.write_text(source.read() + "import threading\nthreading.Thread(target=time.sleep, args=[1e6]).start()\n")
    with Daemon(file, "--workers", "1") as daemon:
        async with AsyncClient(daemon.address) as client:
            assert (await client.run_rollout(0, model=TOY)).reward == 1.0
        assert "spawned afresh" in daemon.log()
