import asyncio
import signal
import time
from pathlib import Path

import psutil
import pytest

from rolloutd.clients import AsyncClient, BadRequest, Draining, Model, Overloaded, Unreachable
from tests.daemon import Daemon, alive, eventually, free_port, rolloutd, until
from tests.endpoint import ScriptedEndpoint
from tests.server.stage import PUPPET, TOY, dealer, receive, request


async def never(_):
    await asyncio.Future()


async def test_after_kill_9_all_descendants_end_and_a_new_broker_gives_the_results(stage):
    with Daemon(PUPPET, "--workers", "2", address=f"tcp://127.0.0.1:{free_port()}") as daemon:
        async with AsyncClient(daemon.address) as client:
            work = [stage.start(client, then="daemonize") for _ in range(4)]
            await stage.started(4)
            await eventually(lambda: len(daemon.descendants()) == 7)
            descendants, [old_folder] = daemon.descendants(), daemon.state_dir.iterdir()
            daemon.kill()
            await eventually(lambda: not any(map(alive, descendants)))
            work.append(stage.start(client))
            stage.open()
            daemon.start()
            traces = await asyncio.gather(*work)
        assert [(trace.reward, trace.attempts) for trace in traces] == [(1.0, 2)] * 4 + [(1.0, 1)]
        await eventually(lambda: not old_folder.exists())


def test_a_start_clears_a_dead_daemons_socket_and_leaves_a_live_neighbours(daemon):
    with Daemon(PUPPET, state_dir=daemon.state_dir) as dead:
        dead_id = dead.status()["boot"]
        dead.kill()
        with Daemon(PUPPET, state_dir=daemon.state_dir):
            until(lambda: not (daemon.state_dir / dead_id).exists())
            assert not (dead.folder / "daemon.sock").exists()
    assert [folder.name for folder in daemon.state_dir.iterdir()] == [daemon.status()["boot"]]


async def test_with_no_broker_a_call_fails_by_its_deadline_and_names_the_address(tmp_path):
    address = f"tcp://127.0.0.1:{free_port()}"
    async with AsyncClient(address) as client:
        with pytest.raises(Unreachable, match=address):
            await client.run_rollout(0, model=TOY, timeout=0.1)
        with pytest.raises(Unreachable, match=address):
            await client.wait_ready(timeout=0.1)


async def test_cancelling_the_task_cancels_a_whole_group_and_closes_its_model_calls(daemon, client):
    before = daemon.status()
    with ScriptedEndpoint(never) as endpoint:
        work = asyncio.create_task(client.run_group({"then": "chat"}, 5, model=Model("m", endpoint.url)))
        await eventually(lambda: endpoint.open == 5)
        work.cancel()
        await eventually(lambda: endpoint.disconnects == 5 and daemon.status()["running"] == 0)
    after = daemon.status()
    assert (after["cancelled"] - before["cancelled"], after["failed"] - before["failed"]) == (5, 0)


def test_the_work_of_a_client_that_has_gone_is_cancelled(daemon, stage):
    with dealer(daemon.address) as socket:
        socket.send_multipart(request("r", "run_group", stage.task(), n=3))
        until(lambda: len(stage.pids()) == 3)
    until(lambda: daemon.status()["running"] == 0)


async def test_a_client_that_blocks_its_loop_past_the_deadline_loses_nothing(daemon, client, stage):
    work = [stage.start(client, options={"timeout": 5}, size=10_000) for _ in range(500)]
    await stage.started(500)
    blocked_at = time.monotonic()
    stage.open()
    until(lambda: daemon.status()["running"] == 0 and time.monotonic() > blocked_at + 5)
    assert [trace.reward for trace in await asyncio.gather(*work)] == [1.0] * 500


async def test_a_deadline_keeps_the_phase(client):
    with ScriptedEndpoint(never) as endpoint:
        trace = await client.run_rollout({"then": "chat"}, model=Model("m", endpoint.url), timeout=1)
    assert (trace.reward, trace.error.code, trace.error.phase) == (None, "deadline", "model")


async def test_overload_is_a_typed_refusal_that_the_client_rides_out_by_default(stage):
    with Daemon(PUPPET, "--workers", "1", "--max-slots", "2", "--max-queued", "3") as daemon:
        async with AsyncClient(daemon.address, retry_overloaded=False) as strict, AsyncClient(daemon.address) as usual:
            accepted = [stage.start(strict) for _ in range(5)]
            with pytest.raises(Overloaded, match="max_queued") as refused:
                await stage.start(strict)
            assert refused.value.retry_after > 0
            await eventually(lambda: daemon.status()["queued"] == 3)
            accepted.pop().cancel()
            accepted.pop().cancel()
            patient = [stage.start(usual) for _ in range(20)]
            await eventually(lambda: daemon.status()["envs"][0]["refused"] > 10)
            stage.open()
            assert [trace.reward for trace in await asyncio.gather(*accepted, *patient)] == [1.0] * 23


async def test_a_client_that_stops_reading_is_held_back_and_gets_everything_later():
    count, size = 600, 2**20
    with Daemon(PUPPET, "--workers", "1", "--max-slots", "8") as daemon, dealer(daemon.address, rcvhwm=1) as socket:
        broker = psutil.Process(daemon.pid)
        before = broker.memory_info().rss
        for number in range(count):
            socket.send_multipart(request(str(number), fields={"size": size}))
        await eventually(lambda: (status := daemon.status())["queued"] and not status["running"])
        assert broker.memory_info().rss - before < 200 * size
        async with AsyncClient(daemon.address) as other:
            assert (await other.run_rollout(0, model=TOY)).reward == 1.0
        replies = [receive(socket)[:2] for _ in range(count)]
        assert sorted(replies) == sorted((str(number), "ok") for number in range(count))


@pytest.mark.parametrize("how", ["SIGTERM", "drain"])
async def test_a_drain_finishes_accepted_work_and_refuses_new(stage, how):
    with Daemon(PUPPET, "--workers", "1", "--max-slots", "1", address=f"tcp://127.0.0.1:{free_port()}") as daemon:
        async with AsyncClient(daemon.address) as client:
            work = [stage.start(client) for _ in range(3)]
            await eventually(lambda: daemon.status()["queued"] == 2)
            if how == "drain":
                assert rolloutd("drain", "--connect", daemon.address).returncode == 0
            else:
                daemon.process.terminate()
            await eventually(lambda: not daemon.status()["ready"])
            with pytest.raises(Draining):
                await client.run_rollout(0, model=TOY)
            stage.open()
            assert daemon.process.wait(60) == 0  # With our loop blocked: the replies must outlive the daemon.
            assert [trace.reward for trace in await asyncio.gather(*work)] == [1.0] * 3
        assert list(daemon.state_dir.iterdir()) == []


async def test_a_second_signal_stops_at_once_and_still_answers(stage):
    with Daemon(PUPPET, "--workers", "1") as daemon:
        async with AsyncClient(daemon.address) as client:
            work = stage.start(client)
            [pid] = await stage.started(1)
            daemon.process.send_signal(signal.SIGINT)
            await eventually(lambda: daemon.status()["draining"])
            daemon.process.send_signal(signal.SIGINT)
            assert ((await work).error.code, (await work).error.retryable) == ("shutdown", True)
        daemon.process.wait(30)
        assert not alive(pid)


async def test_a_reload_rolls_onto_new_code_and_keeps_the_old_if_that_fails(tmp_path, stage):
    file, source = tmp_path / "live.py", Path(PUPPET).read_text()
    file.write_text(source)
    with Daemon(file, "--workers", "2") as daemon:
        async with AsyncClient(daemon.address) as client:
            old, fingerprint = stage.start(client), (await client.info()).fingerprint
            await stage.started(1)
            for broken, cause in (("1 / 0", "ZeroDivisionError"), ("os.environ['PUPPET_BROKEN'] = '/'", "licence")):
                file.write_text(source.replace("VERSION = 1.0", f"VERSION = 9.0; {broken}"))
                refused = rolloutd("reload", "--connect", daemon.address)
                assert (refused.returncode, cause in refused.stderr) == (1, True), refused.stderr
                assert (await client.run_rollout(0, model=TOY)).reward == 1.0
            assert (await client.info()).fingerprint == fingerprint

            file.write_text(source.replace("VERSION = 1.0", "VERSION = 2.0"))
            daemon.process.send_signal(signal.SIGHUP)
            await eventually(lambda: '"reloaded"' in daemon.log())
            assert (await client.info()).fingerprint != fingerprint
            traces = await asyncio.gather(*(client.run_rollout(0, model=TOY) for _ in range(10)))
            assert [trace.reward for trace in traces] == [2.0] * 10
            stage.open()
            assert ((await old).reward, (await old).attempts) == (1.0, 1)
        await eventually(lambda: len(daemon.descendants()) == 3)


async def test_a_stream_gives_what_a_draining_daemon_accepted_before_it_raises(stage):
    async def tasks():
        yield stage.task()
        await stage.started(2)
        daemon.process.terminate()
        await eventually(lambda: daemon.status()["draining"])
        try:
            yield 0
            await asyncio.Future()
        finally:
            stage.open()

    rewards = []
    with Daemon(PUPPET, "--workers", "1") as daemon:
        async with AsyncClient(daemon.address) as client:
            with pytest.raises(Draining):
                async for group in client.stream(tasks(), n=2, model=TOY):
                    rewards += [trace.reward for trace in group]
    assert rewards == [1.0, 1.0]


async def test_a_page_of_tasks_too_large_to_send_is_refused(tmp_path):
    file = tmp_path / "large.py"
    file.write_text(Path(PUPPET).read_text() + "import rolloutd.server.worker.attempt as w\nw.MAX_REPLY_BYTES = 100\n")
    with Daemon(file, "--workers", "1") as daemon:
        async with AsyncClient(daemon.address) as client:
            with pytest.raises(BadRequest, match="Ask for less"):
                await client.tasks()
            assert [task["prompt"] for task in await client.tasks(count=1)] == ["task 0"]


async def test_a_reload_is_answered_when_the_daemon_stops_during_it(tmp_path):
    file, source = tmp_path / "live.py", Path(PUPPET).read_text()
    file.write_text(source)
    with Daemon(file, "--workers", "1") as daemon, dealer(daemon.address) as socket:
        file.write_text(source + f"open('{tmp_path}/loading', 'w')\ntime.sleep(1000)\n")
        socket.send_multipart(request("r", "reload"))
        await eventually((tmp_path / "loading").exists)
        daemon.process.terminate()
        _, kind, refusal = receive(socket)
        assert (kind, refusal["code"], daemon.process.wait(60)) == ("refused", "draining", 0)
