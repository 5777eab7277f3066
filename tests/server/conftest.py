from pathlib import Path

import pytest

from rolloutd.clients import AsyncClient
from tests.daemon import Daemon
from tests.server.stage import PUPPET, Stage


@pytest.fixture(scope="module")
def daemon():
    """Two workers that a module's tests share. Each leaves them idle."""
    with Daemon(PUPPET, "--workers", "2:2") as running:
        yield running


@pytest.fixture
async def client(daemon):
    async with AsyncClient(daemon.address) as connected:
        yield connected


@pytest.fixture
def stage(tmp_path: Path):
    return Stage(tmp_path)
