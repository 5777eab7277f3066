"""`--launcher ray` on a real cluster. The tests share it, so run them in one process."""

import asyncio
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from rolloutd.clients import AsyncClient, BadRequest, Client
from rolloutd.server.access.keys import make_keys
from rolloutd.server.access.zap import Role
from tests.daemon import alive, eventually, rolloutd, until
from tests.rigs.ray_cluster import HEAD, Cluster
from tests.server.stage import PUPPET, TOY, dealer, receive, request

pytestmark = [pytest.mark.rig, pytest.mark.timeout(600), pytest.mark.xdist_group("ray")]

ENV = """
import os, socket
from pathlib import Path
from rolloutd.envs import Env, reward
from scores import SCORE

class Shipped(Env):
    async def rollout(self, task, r):
        r.info.update(host=socket.gethostname(), prompt=task.prompt, files=sorted(os.listdir(Path(__file__).parent)))
        await r.chat().send(task.prompt)

    @reward
    def score(self, task, trace):
        return SCORE
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as running:
        make_keys(running.project / "keys", {"client": Role.CLIENT})
        yield running


@pytest.fixture
def node(cluster):
    added = cluster.add_node()
    yield added
    added.kill()


def configure(cluster, resource):
    state = cluster.folder / "state"
    (cluster.project / "ray.toml").write_text(
        f'keys = "keys"\n[ray]\ncpus = 0\nresources = {{ {resource} = 1 }}\nstate_dir = "{state}"\n'
    )
    return state


def test_code_is_shipped_and_reloaded_and_nothing_outlives_a_killed_daemon(cluster, node):
    state, project = configure(cluster, "far"), cluster.project
    (project / "shipped.py").write_text(ENV)
    (project / "scores.py").write_text("SCORE = 1.0")
    (project / ".env").write_text("KEY=secret")
    (project / "tasks.jsonl").write_text(json.dumps({"prompt": "What is 2 + 3?"}))
    args = "shipped.py", "-c", "ray.toml", "--tasks", "tasks.jsonl", "--workers", "1"
    with cluster.daemon(*args) as daemon, Client(daemon.address) as client:
        trace = client.run_rollout(0, model=TOY)
        assert (trace.reward, trace.info["host"], trace.info["prompt"]) == (1.0, node.name, "What is 2 + 3?")
        assert len(trace.turns) == 1
        assert not {"keys", ".env"} & set(trace.info["files"])
        assert "_raylet" not in Path(f"/proc/{daemon.pid}/maps").read_text()

        (project / "scores.py").write_text("raise RuntimeError('a slip')")
        assert "a slip" in rolloutd("reload", "--connect", daemon.address).stderr
        assert client.run_rollout(0, model=TOY).reward == 1.0
        (project / "scores.py").write_text("SCORE = 2.0")
        assert rolloutd("reload", "--connect", daemon.address).returncode == 0
        assert client.run_rollout(0, model=TOY).reward == 2.0
        until(lambda: len(node.processes("ray::WorkerActor")) == 1 and len(daemon.descendants()) == 1)

        everything = [*daemon.descendants(), *node.processes("ray::WorkerActor"), *node.processes("rolloutd:")]
        assert len(everything) == 4  # The driver, and an actor with its template and worker.
        daemon.kill()
        until(lambda: not any(map(alive, everything)), timeout=30)
    assert not list(state.iterdir())


async def test_the_pool_grows_as_far_as_ray_has_room_and_withdraws_the_rest(cluster, stage):
    configure(cluster, "seat")
    shutil.copy(PUPPET, cluster.project)
    args = "puppet.py", "-c", "ray.toml", "--workers", "1:3", "--slots", "1", "--shrink-after", "0"
    with cluster.daemon(*args) as daemon:
        async with AsyncClient(daemon.address) as client:
            running = [stage.start(client) for _ in range(3)]
            await eventually(lambda: len(daemon.workers("starting")) == 2)
            stage.open()
            assert [(await each).reward for each in running] == [1.0] * 3
            with pytest.raises(BadRequest):
                await client.run_rollout({"size": "large"}, model=TOY)
        until(lambda: len(daemon.status()["workers"]) == 1, timeout=30)
        assert daemon.status()["envs"][0]["restarts"] == 0
        [line] = until(lambda: [line for line in daemon.log().splitlines() if "refused a request" in line])
        assert json.loads(line)["worker"] == "w1"  # A worker's log comes through Ray unchanged.


@pytest.mark.slow
async def test_a_task_that_kills_its_worker_is_found_in_three_deaths(cluster, node, stage):
    configure(cluster, "seat")
    shutil.copy(PUPPET, cluster.project)
    with cluster.daemon("puppet.py", "-c", "ray.toml", "--workers", "1") as daemon:
        async with AsyncClient(daemon.address) as client:
            neighbours = [stage.start(client) for _ in range(50)]
            await stage.started(50)
            error = (await stage.start(client, then="segfault", gate=None)).error
            stage.open()
            assert {(trace.reward, trace.attempts) for trace in await asyncio.gather(*neighbours)} == {(1.0, 2)}
        assert (error.code, daemon.status()["envs"][0]["restarts"]) == ("worker_died", 3)
        assert "SIGSEGV" in error.cause


def test_a_wrong_address_fails_the_start_at_once(cluster):
    configure(cluster, "seat")
    daemon = cluster.daemon("arithmetic", "-c", "ray.toml", address=f"{HEAD}:6380")
    with pytest.raises(AssertionError, match=f"exited with 2:\n.*cannot reach a Ray cluster at {HEAD}:6380"), daemon:
        pass


@pytest.mark.slow
def test_a_killed_node_and_a_cut_link_lose_no_rollout_and_deliver_none_twice(cluster, node, tmp_path):
    configure(cluster, "seat")
    shutil.copy(PUPPET, cluster.project)

    def survives(fault, node):
        gate, starts = tmp_path / f"{node.name}.gate", tmp_path / f"{node.name}.starts"
        starts.touch()
        until(lambda: len(daemon.workers()) == 2 and node.name in {worker["host"] for worker in daemon.workers()})
        ids = [f"{node.name}-{index}" for index in range(8)]
        for each in ids:
            socket.send_multipart(request(each, fields={"gate": str(gate), "starts": str(starts), "then": "daemonize"}))
        until(lambda: len(starts.read_text().split()) == 8)
        work = [*node.processes("rolloutd: worker"), *node.processes("sleep")]
        assert len(work) == 1 + 4

        fault(node)
        until(lambda: not any(map(alive, work)))
        until(lambda: len(starts.read_text().split()) == 12)
        gate.touch()
        replies = [receive(socket) for _ in ids]
        assert sorted(each for each, _, _ in replies) == ids
        traces = [trace for _, _, [trace] in replies]
        assert Counter((trace["reward"], trace.get("attempts", 1)) for trace in traces) == {(1.0, 1): 4, (1.0, 2): 4}

    args = "puppet.py", "-c", "ray.toml", "--workers", "2", "--stall-timeout", "8"
    with cluster.daemon(*args) as daemon, dealer(daemon.address) as socket:
        survives(lambda node: node.kill(), node)
        # The replacement waits in Ray until there is a node for it, as it would for the autoscaler.
        assert len(daemon.workers("starting")) == 1
        survives(cluster.cut, cluster.add_node())

        socket.send_multipart(request("last", method="health"))
        assert receive(socket)[0] == "last"
        assert (daemon.status()["completed"], daemon.status()["failed"]) == (16, 0)
        daemon.process.terminate()
        assert daemon.process.wait(60) == 0
        until(lambda: not cluster.head.processes("rolloutd:") and not cluster.head.processes("ray::WorkerActor"))
