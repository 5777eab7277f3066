"""A trainer can always exit, and its work ends when it does."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.daemon import Daemon, alive, free_port, until
from tests.server.stage import PUPPET

EXITING = Path(__file__).with_name("exiting.py")
PATIENCE = 10
QUICKLY = {"ROLLOUTD_RECONNECT_TIMEOUT": "0.2"}


@pytest.fixture(scope="module")
def daemon():
    with Daemon(PUPPET, "--workers", "1", env=QUICKLY) as running:
        yield running


@pytest.fixture(scope="module")
def tcp_daemon():
    with Daemon(PUPPET, "--workers", "1", address=f"tcp://127.0.0.1:{free_port()}", env=QUICKLY) as running:
        yield running


@contextlib.contextmanager
def trainer(function, daemon, task, how):
    command = [sys.executable, "-P", EXITING, function, daemon.address, json.dumps(task), how]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    until(lambda: not daemon.status()["running"])


def fork_during_a_rollout(process, stage):
    until(stage.pids)
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "forked\n"


@pytest.mark.parametrize(
    ("how", "status"), [("break", 0), ("break, never closing", 0), ("raise", 1), ("Ctrl-C", -signal.SIGINT)]
)
def test_a_trainer_exits_while_the_iterator_of_its_stream_blocks(daemon, how, status):
    with trainer("stream_from_a_queue", daemon, {}, how) as process:
        assert process.stdout.readline() == "starved\n"
        if how == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == status


@pytest.mark.parametrize("served", ["daemon", "tcp_daemon"], ids=["ipc", "tcp"])
@pytest.mark.parametrize(
    ("function", "how"), [("fork", "os.fork"), ("fork", "multiprocessing"), ("fork_in_asyncio", "multiprocessing")]
)
def test_a_killed_trainers_work_is_cancelled_though_its_forked_child_lives(request, stage, served, function, how):
    daemon = request.getfixturevalue(served)
    cancelled = daemon.status()["cancelled"]
    with trainer(function, daemon, stage.task(), how) as process:
        fork_during_a_rollout(process, stage)
        [child] = psutil.Process(process.pid).children()
        process.kill()
        until(lambda: not daemon.status()["running"], PATIENCE)
        assert daemon.status()["cancelled"] == cancelled + 1
        assert alive(child)


@pytest.mark.parametrize("served", ["daemon", "tcp_daemon"], ids=["ipc", "tcp"])
def test_a_trainers_work_is_untouched_by_a_forked_child_that_exits(request, stage, served):
    with trainer("fork", request.getfixturevalue(served), stage.task(), "brief") as process:
        fork_during_a_rollout(process, stage)
        stage.open()
        assert process.stdout.readline() == "1.0\n"
        assert len(stage.pids()) == 1
