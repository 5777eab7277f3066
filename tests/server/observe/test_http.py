import asyncio
import json
import shutil
import subprocess
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rolloutd.clients import AsyncClient, Client, Model
from tests.daemon import Daemon, eventually, free_port, until
from tests.endpoint import ScriptedEndpoint
from tests.server.stage import PUPPET, TOY
from tests.shared_data import unavailable


@pytest.fixture
def watched():
    http = f"127.0.0.1:{free_port()}"
    with Daemon(PUPPET, "--workers", "1", "--max-slots", "2", "--http", http) as daemon:

        def get(path):
            try:
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{http}{path}") as reply:
                    return reply.status, reply.read().decode()
            except urllib.error.HTTPError as error:
                return error.code, error.read().decode()

        daemon.get = get
        yield daemon


def value(daemon, name, **labels):
    samples = [s for family in text_string_to_metric_families(daemon.get("/metrics")[1]) for s in family.samples]
    return sum(s.value for s in samples if s.name == f"rolloutd_{name}" and labels.items() <= s.labels.items())


async def test_metrics_follow_the_work_and_readiness_follows_a_drain(watched, stage):
    async with AsyncClient(watched.address) as client:
        await client.run_group({"then": "chat"}, 2, model=TOY)
        with ScriptedEndpoint(lambda _: asyncio.Future()) as silent:
            await client.run_rollout({"then": "chat"}, model=Model("m", silent.url), timeout=0.3)
        held = [stage.start(client) for _ in range(3)]
        await eventually(lambda: value(watched, "slots_in_phase", phase="rollout") == 2)
        assert [value(watched, name) for name in ("slots_running", "slots_queued", "workers")] == [2, 1, 1]
        assert value(watched, "rollouts_total", outcome="completed") == 2
        assert value(watched, "rollout_errors_total", cause="deadline") == 1
        assert value(watched, "queue_wait_seconds_count") == 4
        assert value(watched, "tokens_total", kind="output") > 0
        assert value(watched, "phase_seconds_total", phase="model") > 0
        assert [running["phase"] for running in watched.status()["oldest"]] == ["rollout"] * 2

        assert watched.get("/readyz") == (200, "ready\n")
        watched.process.terminate()
        await eventually(lambda: watched.get("/readyz")[0] == 503)
        assert watched.get("/healthz")[0] == 200
        stage.open()
        await asyncio.gather(*held)
    [failed] = [line for line in map(json.loads, watched.log().splitlines()) if line["event"] == "a rollout failed"]
    assert (failed["env"], failed["worker"], bool(failed["request"])) == ("puppet", "w1", True)


@pytest.mark.rig
def test_promtool_accepts_the_metrics(watched):
    if not shutil.which("promtool"):
        unavailable("promtool is not installed")
    with Client(watched.address) as client:
        client.run_group({"then": "one unencodable"}, 2, model=TOY)
    until(lambda: value(watched, "worker_memory_bytes"))
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=watched.get("/metrics")[1], text=True, capture_output=True
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
