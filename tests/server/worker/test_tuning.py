"""What is tuned for speed must not show in an environment."""

import gc
import os
from pathlib import Path

import psutil
import pytest

from rolloutd.clients import Client, Model
from rolloutd.server.worker.collector import CollectorTuner
from tests.daemon import Daemon
from tests.endpoint import ScriptedEndpoint
from tests.server.stage import PUPPET, TOY


@pytest.fixture(scope="module")
def daemon():
    with Daemon(PUPPET) as running:
        yield running


def test_an_environments_cyclic_garbage_is_collected(daemon):
    with Client(daemon.address) as client:
        alive = [client.run_rollout({"then": "leave a cycle"}, model=TOY).info["knots"] for _ in range(200)]
    assert max(alive) < 30


def test_a_pooled_connection_does_not_keep_the_rollout_that_opened_it(daemon):
    with Client(daemon.address) as client, ScriptedEndpoint() as endpoint:
        traces = client.run_group({"then": "chat"}, 8, model=Model("m", endpoint.url))
        assert [trace.reward for trace in traces] == [1] * 8
        assert client.run_rollout({"then": "count sessions"}, model=TOY).info["sessions"] == 0


def test_a_limit_works_in_a_task_that_has_outlived_its_rollout(daemon):
    with Client(daemon.address) as client:
        client.run_rollout({"then": "keep the context"}, model=TOY)
        assert client.run_rollout({"then": "use a limit in the kept context"}, model=TOY).info["limited"]


def test_the_collector_is_put_off_for_a_crowd_but_not_for_long():
    before, thresholds = gc.get_threshold(), []
    try:
        tuner = CollectorTuner()
        tuner.note_load(1000)
        thresholds.append(gc.get_threshold()[0])
        for _ in range(61):
            tuner.on_beat(100)
            thresholds.append(gc.get_threshold()[0])
    finally:
        gc.set_threshold(*before)
    assert thresholds == [*[260_000] * 60, 700, 35_000]


def test_only_the_brokers_io_thread_yields_to_other_work(daemon):
    threads = [
        (each.pid, thread.id)
        for each in (psutil.Process(daemon.pid), *daemon.descendants())
        for thread in each.threads()
    ]
    patient = {
        (pid, Path(f"/proc/{pid}/task/{thread}/comm").read_text().partition("/")[0])
        for pid, thread in threads
        if os.sched_getscheduler(thread) != os.sched_getscheduler(0)
    }
    assert patient == {(daemon.pid, "ZMQbg")}
