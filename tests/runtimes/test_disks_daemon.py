"""Prepared disks under a real daemon with two workers, and `rolloutd prepare`."""

import asyncio
import json
import os
import random
import signal
import socketserver
import threading
from pathlib import Path

import pytest

from rolloutd.clients import AsyncClient
from rolloutd.protocol.errors import BadRequest
from tests.daemon import Daemon, alive, eventually, rolloutd
from tests.runtimes.local import need_bubblewrap
from tests.runtimes.served import TOY, end


class Witness(socketserver.ThreadingTCPServer):
    """Each setup tells it its name, and then waits unless that name starts with "free" or has been released."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.heard, self._released, self._changed = [], set(), threading.Condition()

    def finish_request(self, request, client_address):
        self.heard.append(name := request.recv(99).decode().strip())
        with self._changed:
            self._changed.wait_for(lambda: name.startswith("free") or name in self._released, 150)

    def release(self, name):
        with self._changed:
            self._released.add(name)
            self._changed.notify_all()

    def task(self, name, then="echo ready > made"):
        call = f"bash -c 'exec 3<> /dev/tcp/127.0.0.1/{self.server_address[1]}; echo {name} >&3; cat <&3'"
        # The check also fails if another rollout's write is seen.
        check = 'test "$(cat made)" = ready && echo changed > made'
        return {"prompt": name, "check": check, "sandbox": {"setup": ["mkdir once", call, then]}}


@pytest.fixture(scope="module")
def witness():
    with Witness() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    need_bubblewrap()
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def daemon(home):
    with Daemon("shell", "--workers", "2:2", env={"XDG_CACHE_HOME": str(home)}) as running:
        yield running


@pytest.fixture
async def client(daemon):
    async with AsyncClient(daemon.address) as connected:
        yield connected


def leftovers(home):
    unfinished = [*home.glob("rolloutd/disks/*/*.draft"), *home.glob("rolloutd/disks/*/*.trash")]
    return unfinished + [line for line in Path("/proc/mounts").read_text().splitlines() if str(home) in line]


async def test_workers_share_one_preparation_which_holds_up_nothing(daemon, client, witness):
    task = witness.task("shared")
    first = asyncio.create_task(client.run_rollout(task, model=TOY))
    await eventually(lambda: "shared" in witness.heard)
    waiting = [asyncio.create_task(client.run_rollout(task, model=TOY)) for _ in range(6)]
    await eventually(lambda: [worker["slots"] >= 3 for worker in daemon.workers()] == [True, True])
    await end([first])
    assert (await client.run_rollout(witness.task("free-other"), model=TOY)).reward == 1
    assert not any(rollout.done() for rollout in waiting)
    witness.release("shared")
    assert [trace.reward for trace in await asyncio.gather(*waiting)] == [1] * 6
    assert witness.heard.count("shared") == 1


async def test_a_failure_shows_its_log_and_is_not_repeated(client, witness, home):
    task = witness.task("free-failing", then="echo no such package: $((6 * 7)); exit 3")
    traces = await asyncio.gather(*(client.run_rollout(task, model=TOY) for _ in range(4)))
    for trace in [*traces, await client.run_rollout(task, model=TOY)]:
        assert (trace.reward, trace.error.code, trace.error.retryable) == (None, "sandbox_setup", False)
        assert "no such package: 42" in trace.error.cause
    assert witness.heard.count("free-failing") == 1
    await eventually(lambda: not leftovers(home))


async def test_a_request_cannot_copy_the_daemons_files(client, home):
    for spec in ({"copy": {str(home): "."}}, {"dockerfile": str(home)}):
        with pytest.raises(BadRequest, match="cannot copy or build from"):
            await client.run_rollout({"prompt": "-", "check": "true", "sandbox": spec}, model=TOY)


async def test_a_preparation_whose_worker_is_killed_starts_afresh(daemon, client, witness, home):
    rollout = asyncio.create_task(client.run_rollout(witness.task("killed"), model=TOY))
    await eventually(lambda: "killed" in witness.heard)
    setups = [process for process in daemon.descendants() if process.name() == "cat"]
    os.kill(max(daemon.workers(), key=lambda worker: worker["slots"])["pid"], signal.SIGKILL)
    await eventually(lambda: witness.heard.count("killed") == 2)
    witness.release("killed")
    assert (await rollout).reward == 1
    await eventually(lambda: not leftovers(home) and not any(map(alive, setups)))


@pytest.mark.rig
async def test_disks_survive_a_killed_daemon_and_a_command_prepares_them_ahead(witness, tmp_path):
    tasks = [witness.task("free-ahead"), witness.task("free-broken", then="echo oh no; false"), witness.task("cut")]
    (tmp_path / "two.jsonl").write_text("\n".join(map(json.dumps, tasks[:2])))
    options = {"env": {"XDG_CACHE_HOME": str(tmp_path)}, "cwd": tmp_path}
    prepared = rolloutd("prepare", "shell", "--tasks", "two.jsonl", **options)
    assert prepared.returncode == 1, prepared.stderr
    assert "task 1: the sandbox's disk could not" in prepared.stdout and "oh no\n" in prepared.stdout
    assert "1 ready, 1 failed" in prepared.stdout
    with Daemon("shell", "--workers", "1:1", **options) as daemon:
        async with AsyncClient(daemon.address) as client:
            cut = asyncio.create_task(client.run_rollout(tasks[2], model=TOY))
            await eventually(lambda: "cut" in witness.heard)
            family = daemon.descendants()
            daemon.kill()
            await end([cut])
        await eventually(lambda: not any(map(alive, family)))
        assert leftovers(tmp_path)
        daemon.start()
        async with AsyncClient(daemon.address) as client:
            assert (await client.run_rollout(tasks[0], model=TOY)).reward == 1
        await eventually(lambda: not leftovers(tmp_path))
    assert witness.heard.count("free-ahead") == 1
    (tmp_path / "small.toml").write_text('[sandbox]\ncache_size = "1KB"\n')
    again = rolloutd("prepare", "shell", "--tasks", "two.jsonl", "--clear", "-c", "small.toml", **options)
    assert (witness.heard.count("free-ahead"), witness.heard.count("free-broken")) == (2, 2)
    assert "1 more did not fit" in again.stdout


@pytest.mark.slow
async def test_the_wait_for_a_disk_does_not_count_against_max_seconds(client, witness):
    task = witness.task("free-slow", then="sleep 6; echo ready > made")
    trace = await client.run_rollout(task, model=TOY, budgets={"max_seconds": 4})
    assert (trace.reward, trace.truncated) == (1, False)


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_cancels_and_kills_at_any_moment_leave_nothing_outside_the_cache(daemon, client, witness, home):
    chance, before = random.Random(0), len(daemon.descendants())
    for number in range(15):
        tasks = [witness.task(f"free-{number}-{chance.randrange(3)}") for _ in range(6)]
        rollouts = [asyncio.create_task(client.run_rollout(task, model=TOY)) for task in tasks]
        await asyncio.sleep(chance.uniform(0, 0.6))
        await end(rollouts[:2])
        if number % 3 == 0:
            os.kill(chance.choice(await eventually(daemon.workers))["pid"], signal.SIGKILL)
        assert [trace.reward for trace in await asyncio.gather(*rollouts[2:])] == [1] * 4
    assert (await client.run_rollout(witness.task("free-last"), model=TOY)).reward == 1
    await eventually(lambda: not leftovers(home) and not daemon.status()["running"])
    await eventually(lambda: len(daemon.descendants()) <= before + 4)  # Each worker has a launcher and a spare keeper.
    assert [path.name.partition("-")[0] for path in home.glob("rolloutd/disks/*")] == ["bubblewrap"]
