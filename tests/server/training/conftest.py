import asyncio
import os
import signal
from pathlib import Path

import pytest

from rolloutd.clients import AsyncClient
from tests.daemon import Daemon, eventually, free_port
from tests.inference.conftest import tokenizers  # noqa: F401

PLAYER = Path(__file__).with_name("player.py")


@pytest.fixture(scope="module")
def daemon():
    """Default settings, but for a fixed pool. It is on TCP, so that a connection can be cut."""
    address = f"tcp://127.0.0.1:{free_port()}"
    with Daemon(f"{PLAYER}:Player", "--workers", "2", "--runtime", "subprocess", address=address) as running:
        yield running


@pytest.fixture
async def client(daemon):
    async with AsyncClient(daemon.address) as connected:
        yield connected
    await eventually(lambda: not daemon.status()["running"] and len(daemon.workers()) >= 2)


def env_status(daemon):
    return daemon.status()["envs"][0]


def kill_busy_workers(daemon):
    for worker in daemon.workers():
        if worker["slots"]:
            os.kill(worker["pid"], signal.SIGKILL)


async def outlast(daemon, seconds):
    """Wait until the daemon has been up this much longer, for a test that a time limit does not strike."""
    until = daemon.status()["uptime"] + seconds
    await eventually(lambda: daemon.status()["uptime"] > until)


def start(work):
    return asyncio.ensure_future(work)
