import asyncio
import os
import signal
from pathlib import Path

import psutil
import pytest

from rolloutd.clients import AsyncClient, NotReady
from tests.daemon import Daemon, alive, eventually
from tests.server.stage import PUPPET, TOY


async def test_a_killed_workers_requests_run_again_and_its_descendants_end(daemon, client, stage):
    work = stage.start(client, 4, then="daemonize")
    [pid] = set(await stage.started(4))
    await eventually(lambda: sum(process.name() == "sleep" for process in daemon.descendants()) == 4)
    strays = [process for process in daemon.descendants() if process.name() == "sleep"]
    os.kill(pid, signal.SIGKILL)
    await stage.started(8)
    await eventually(lambda: not any(map(alive, strays)))
    stage.open()
    assert [(trace.reward, trace.attempts) for trace in await work] == [(1.0, 2)] * 4
    await eventually(lambda: len(daemon.workers()) == 2)


async def test_a_task_that_kills_its_worker_fails_alone_with_the_cause(client, stage):
    neighbours = [stage.start(client) for _ in range(20)]
    killer = stage.start(client, then="segfault", gate=None)
    await stage.started(21 + 11)
    stage.open()
    error = (await killer).error
    assert (error.code, error.retryable) == ("worker_died", False)
    assert "SIGSEGV" in error.cause
    assert 'puppet.py", line' in error.cause
    assert [trace.reward for trace in await asyncio.gather(*neighbours)] == [1.0] * 20


async def test_a_lost_template_is_started_again(daemon, client, stage):
    work = stage.start(client)
    [pid] = await stage.started(1)
    psutil.Process(pid).parent().kill()
    await stage.started(2)
    stage.open()
    assert ((await work).reward, (await work).attempts) == (1.0, 2)


async def test_a_stalled_worker_is_killed_and_the_log_says_where_it_was(stage):
    with Daemon(PUPPET, "--workers", "1", "--stall-timeout", "2") as daemon:
        async with AsyncClient(daemon.address) as client:
            trace = await stage.start(client, then="stall once", gate=None)
        assert (trace.reward, trace.attempts) == (1.0, 2)
        await eventually(lambda: not alive(stage.pids()[0]))
        await eventually(lambda: "stall_timeout" in daemon.log() and "in rollout" in daemon.log())


async def test_what_must_not_run_twice_is_repeated_by_neither_broker_nor_client(tmp_path, stage):
    (tmp_path / "once.py").write_text(Path(PUPPET).read_text() + "Puppet.repeatable = False\n")
    with Daemon(tmp_path / "once.py", "--workers", "1") as daemon:
        async with AsyncClient(daemon.address) as client:
            work = stage.start(client)
            os.kill((await stage.started(1))[0], signal.SIGKILL)
            assert (await work).error.code == "worker_died"
            work = stage.start(client)
            await stage.started(2)
            daemon.kill()
            daemon.start()
            assert (await work).error.code == "connection_lost"
        assert len(stage.pids()) == 2


async def test_a_crash_loop_turns_readiness_false_shows_its_cause_and_mends(tmp_path):
    broken = tmp_path / "broken"
    with Daemon(PUPPET, "--workers", "1", env={"PUPPET_BROKEN": str(broken)}) as daemon:
        broken.touch()
        os.kill(daemon.workers()[0]["pid"], signal.SIGKILL)
        await eventually(lambda: "the licence server is down" in (daemon.status()["problem"] or ""))
        assert not daemon.status()["ready"]
        async with AsyncClient(daemon.address) as client:
            with pytest.raises(NotReady, match="the licence server is down"):
                await client.wait_ready(timeout=1)
            assert "the licence server is down" in (await client.run_rollout(0, model=TOY, timeout=0.2)).error.cause
            broken.unlink()
            assert (await client.run_rollout(0, model=TOY)).reward == 1.0
            assert (await client.health()).ready


async def test_workers_are_recycled_by_count_and_by_memory():
    with Daemon(PUPPET, "--workers", "1", "--recycle-after", "5", "--max-memory", "200MiB") as daemon:
        async with AsyncClient(daemon.address) as client:
            traces = await asyncio.gather(*(client.run_rollout(0, model=TOY) for _ in range(20)))
            assert len({trace.info["pid"] for trace in traces}) == 4
            assert {(trace.reward, trace.attempts) for trace in traces} == {(1.0, 1)}
            swollen = await client.run_rollout({"then": "swell"}, model=TOY)
            await eventually(lambda: not alive(swollen.info["pid"]))
            assert daemon.status()["envs"][0]["restarts"] == 0
